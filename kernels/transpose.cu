// Turns tied MXFP8 rows into an operand of the weight gradient; groups.cuh has its layout.
// A block takes one run of one group's rows and 128 columns. Each 32 columns get one scale for the
// run. A thread holds 16 x 16 values, so the transposition happens in registers.
#include "groups.cuh"
#include "transpose.cuh"

constexpr int THREADS = 256, COLUMNS = 128;

// The scale that 16 values need, given the one that they have.
__device__ inline int scale_needed(uint4 values, int scale) {
  // Magnitudes order as integers. The floor, e4m3's least normal, bounds how far a scale drops.
  u32 largest = 0x08000800;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 magnitudes = (&values.x)[i] & 0x7f7f7f7f;
    largest = __vmaxu2(largest, __vmaxu2(magnitudes, magnitudes << 8));
  }
  int exponent = ((max(largest, largest << 16) >> 24) + 1) >> 3;  // a mantissa above 1.75 carries
  return scale == NAN_SCALE ? scale : scale + exponent - 15;
}

// With GATHER, `in` holds tokens. Blocks take `across` pieces of each run, for all runs, and then
// the next `across` pieces.
template <bool GATHER>
__global__ void __launch_bounds__(THREADS, 2)
    transpose(MX in, Groups groups, const int* __restrict__ slot_of, u32 top_k, u8* out_values,
              u8* out_scales, u32 runs, u32 across, int width) {
  __shared__ int first_row, row_count, panel, needed[COLUMNS / BLOCK];
  __shared__ alignas(16) int tokens[RUN];
  __shared__ alignas(16) u8 scales[RUN];
  int run = blockIdx.x / across % runs;
  int first_column = (blockIdx.x / across / runs * across + blockIdx.x % across) * COLUMNS;
  if (first_column >= width) return;

  bool found = false;
  for (int group = threadIdx.x; group < groups.count; group += THREADS) {
    int start = groups.start(group), size = groups.end(group) - start;
    int index = run - first_run(group, start);
    if (index < 0 || index >= ceil_div(size, RUN)) continue;
    found = true;
    first_row = start + index * RUN, row_count = size - index * RUN;
    panel = first_panel(group, start) + index * (RUN / PANEL);
  }
  if (threadIdx.x < COLUMNS / BLOCK) needed[threadIdx.x] = 0;
  if (!__syncthreads_or(found)) return;  // a spare run

  int first = first_row, count = row_count;
  u32 two_scales[2];  // a row's 128 columns lie in one tied run, so they have one scale
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    int i = pass * THREADS + threadIdx.x, source = first + i;
    if (GATHER) tokens[i] = source = i < count ? __ldg(slot_of + source) / top_k : 0;
    two_scales[pass] =
        i < count ? __ldg(in.scales + source * in.scale_stride + first_column / BLOCK) : 0;
  }
  if (GATHER) __syncthreads();

  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int row = warp / 2 * PANEL + lane / 4 * 16, offset = warp % 2 * 64 + lane % 4 * 16;
  int column = first_column + offset, block = offset / BLOCK;
  uint4 values[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    i64 source = GATHER ? tokens[row + i] : first + row + i;
    values[i] = load_vector(in.values + column + source * width, row + i < count && column < width);
  }
  scales[threadIdx.x] = two_scales[0], scales[THREADS + threadIdx.x] = two_scales[1];
  __syncthreads();

  uint4 own = *reinterpret_cast<uint4*>(&scales[row]);
  auto own_scale = [&](int i) { return int(__byte_perm((&own.x)[i / 4], 0, 0x4440 + i % 4)); };
  int scale = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) scale = max(scale, scale_needed(values[i], own_scale(i)));
  atomicMax(&needed[block], scale);
  __syncthreads();
  scale = needed[block];

  // Panels past the group's last belong to the next group.
  if (column >= width || warp / 2 * PANEL >= count) return;
  if (row == 0 && column % BLOCK == 0)
    out_scales[i64(run) * (width / BLOCK) + column / BLOCK] = scale;
#pragma unroll
  for (int i = 0; i < 16; ++i) values[i] = rescale16(values[i], own_scale(i), scale);
  u8* target = out_values + (i64(panel + warp / 2) * width + column) * PANEL + row % PANEL;
  for_each_column(
      values, [&](int j, uint4 bytes) { *reinterpret_cast<uint4*>(target + j * PANEL) = bytes; });
}
