// The weight cast: round to bf16, then scale in 32x32 tiles. A block takes 32 rows of one run.
// With TIE, the run's tiles then move to their largest scale. Doing that as a second step makes
// the result the same when `In` is e4m3: tiles that were cast on another rank.
// The output takes one stripe of 32 rows from each of `parts` weights in turn.
#include "mx.cuh"

constexpr int WARPS = 8, ROWS = BLOCK / WARPS;

template <class In, bool TIE>
__global__ void __launch_bounds__(WARPS * 32, 3)
cast_weight(MX in, i64 expert_stride, i64 expert_scale_stride, MX out, int part, int parts,
            int stripes, int width) {
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 runs = ceil_div(width, RUN), all_stripes = blockIdx.x / runs;
  i64 expert = all_stripes / stripes, stripe = all_stripes % stripes;
  int column = blockIdx.x % runs * RUN + lane * 16;
  bool valid = column < width;
  const In* source = reinterpret_cast<const In*>(in.values) + expert * expert_stride +
                     (stripe * BLOCK + warp * ROWS) * in.value_stride + column;

  uint4 values[ROWS];
  u32 scale = 0;
  if constexpr (sizeof(In) == 1) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) values[i] = load_vector(source + i * in.value_stride, valid);
    if (valid)
      scale = in.scales[expert * expert_scale_stride + stripe * in.scale_stride + column / BLOCK];
  } else {
    float x[ROWS * 16];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) load16(x + i * 16, source + i * in.value_stride, valid);
    if (sizeof(In) == 4) {
#pragma unroll
      for (int i = 0; i < ROWS * 16; ++i) x[i] = __uint_as_float(pack_bf16(0, x[i]));
    }
    __shared__ u32 scales[WARPS][32];
    scales[warp][lane] = block_max(scale_of(x));
    __syncthreads();
#pragma unroll
    for (int other = 0; other < WARPS; ++other) scale = max(scale, scales[other][lane]);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) values[i] = quantize16(x + i * 16, scale);
  }

  u32 tied = TIE ? warp_max(scale) : scale;
  if (!valid) return;
  i64 out_stripe = i64(all_stripes) * parts + part;
  u8* target = out.values + (out_stripe * BLOCK + warp * ROWS) * out.value_stride + column;
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    *reinterpret_cast<uint4*>(target + i * out.value_stride) =
        TIE ? rescale16(values[i], scale, tied) : values[i];
  if (warp == 0 && lane % 2 == 0) out.scales[out_stripe * out.scale_stride + column / BLOCK] = tied;
}
