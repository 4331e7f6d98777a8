// Turns MXFP8 rows into an operand that is contracted along its rows; groups.cuh has the layout.
// A block takes one run of one group's rows and 128 columns. Each 32 columns get one scale for the
// run. A thread holds 16 x 16 values, so the transposition happens in registers.
#include "groups.cuh"
#include "transpose.cuh"

constexpr int THREADS = 256, COLUMNS = 128;
// Blocks that run together read 512 consecutive bytes of a row. Gathered rows then repeat within
// the L2 cache, because all runs of those columns come before any other columns.
constexpr int NEIGHBOURS = 4;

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

// `slot_of` gathers the rows from tokens. `rows_per_scale` is 32 for weights and otherwise 1.
__global__ void __launch_bounds__(THREADS, 2)
transpose(MX in, u32 rows_per_scale, Groups groups, const int* __restrict__ slot_of, u32 top_k,
          u8* out_values, u8* out_scales, u32 runs, int width) {
  __shared__ int first_row, row_count, panel, needed[COLUMNS / BLOCK];
  __shared__ alignas(16) int sources[RUN];
  __shared__ alignas(16) u8 scales[COLUMNS / BLOCK][RUN];
  int run = blockIdx.x / NEIGHBOURS % runs;
  int first_column = (blockIdx.x / NEIGHBOURS / runs * NEIGHBOURS + blockIdx.x % NEIGHBOURS) * COLUMNS;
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

  for (int i = threadIdx.x; i < RUN; i += THREADS)
    sources[i] = i >= row_count ? -1 : slot_of ? int(slot_of[first_row + i] / top_k) : first_row + i;
  __syncthreads();

  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int row = warp / 2 * PANEL + lane / 4 * 16, offset = warp % 2 * 64 + lane % 4 * 16;
  int column = first_column + offset, block = offset / BLOCK;
  uint4 values[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    int source = sources[row + i];
    values[i] = load_vector(in.values + source * in.value_stride + column, source >= 0 && column < width);
  }
#pragma unroll
  for (int pass = 0; pass < RUN * 4 / THREADS; ++pass) {
    int i = (pass * THREADS + threadIdx.x) / 4, j = threadIdx.x % 4, source = sources[i];
    bool valid = source >= 0 && first_column + j * BLOCK < width;
    i64 scale_row = rows_per_scale == 1 ? source : source / BLOCK;
    scales[j][i] = valid ? __ldg(in.scales + scale_row * in.scale_stride + first_column / BLOCK + j) : 0;
  }
  __syncthreads();

  uint4 own = *reinterpret_cast<uint4*>(&scales[block][row]);
  auto own_scale = [&](int i) { return int(__byte_perm((&own.x)[i / 4], 0, 0x4440 + i % 4)); };
  int scale = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) scale = max(scale, scale_needed(values[i], own_scale(i)));
  atomicMax(&needed[block], scale);
  __syncthreads();
  scale = needed[block];

  // Panels past the group's last belong to the next group.
  if (column >= width || warp / 2 * PANEL >= row_count) return;
  if (row == 0 && column % BLOCK == 0) out_scales[i64(run) * (width / BLOCK) + column / BLOCK] = scale;
#pragma unroll
  for (int i = 0; i < 16; ++i) values[i] = rescale16(values[i], own_scale(i), scale);
  u8* target = out_values + (i64(panel + warp / 2) * width + column) * PANEL + row % PANEL;
  for_each_column(values, [&](int j, uint4 bytes) { *reinterpret_cast<uint4*>(target + j * PANEL) = bytes; });
}
