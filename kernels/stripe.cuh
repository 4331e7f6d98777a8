// Casts a stripe of a weight, 32 rows by one run, to exact 32x32 tiles. A warp takes four rows.
#pragma once
#include "mx.cuh"

constexpr int WARPS = 8, ROWS = BLOCK / WARPS, TILES = RUN / BLOCK;

// `source` is this lane's place in the first of its rows, and `is_there(i)` says which of those
// exist. Returns the scale of its tile, which is at `least` so large. The whole block calls it.
template <class In, class Predicate>
__device__ u32 cast_stripe(uint4 (&values)[ROWS], const In* source, i64 stride, Predicate is_there,
                           u32 least, u8 (&scratch)[TILES][WARPS]) {
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 pairs[ROWS][8];  // bf16, which halves the registers
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    uint4 vectors[sizeof(In)];
#pragma unroll
    for (int j = 0; j < sizeof(In); ++j)
      vectors[j] = load_vector((const uint4*)(source + i * stride) + j, is_there(i));
    const u32* words = &vectors[0].x;
#pragma unroll
    for (int j = 0; j < 8; ++j)
      pairs[i][j] = sizeof(In) == 2
                        ? words[j]
                        : pack_bf16(element<In>(words, 2 * j), element<In>(words, 2 * j + 1));
  }
  u32 largest = 0;  // magnitudes order as integers, with NaN on top
#pragma unroll
  for (int i = 0; i < ROWS * 8; ++i) largest = __vmaxu2(largest, pairs[i / 8][i % 8] & 0x7fff7fff);
  float x[16], amax[] = {element<bf16>(&largest, 0), element<bf16>(&largest, 1)};
  u32 scale = block_max(max(scale_of(amax), least));
  if (lane % 2 == 0) scratch[lane / 2][warp] = scale;
  __syncthreads();
#pragma unroll
  for (int other = 0; other < WARPS; ++other) scale = max(scale, u32(scratch[lane / 2][other]));
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
#pragma unroll
    for (int j = 0; j < 16; ++j) x[j] = element<bf16>(pairs[i], j);
    values[i] = quantize16(x, scale);
  }
  return scale;
}
