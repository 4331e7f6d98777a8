// The weight cast for FSDP, where a rank's rows may cut the 32x32 tiles. A tile gets the scale that
// those rows need, or the one that it has if that is larger. So cut tiles are cast once more, when
// the ranks have taken their maximum. A launch serves several weights, and a block takes a stripe.
#include "stripe.cuh"

constexpr int MOST_SHARDS = 8;

// `Placement` in formats.py describes the fields.
struct Shard {
  const void* input;
  i64 values_at, scales_at;
  int matrices, rows, width, skipped_rows, tiles_down, tiles_across;
  int first_block;  // of the launch
};

struct Shards {
  Shard each[MOST_SHARDS];
};

template <class In>
__global__ void __launch_bounds__(WARPS * 32, sizeof(In) == 4 ? 3 : 4)
    cast_shards(const __grid_constant__ Shards shards, int count, u8* values, u8* scales) {
  __shared__ alignas(8) u8 scratch[TILES][WARPS];
  while (shards.each[--count].first_block > blockIdx.x);
  const Shard& shard = shards.each[count];
  u32 block = blockIdx.x - shard.first_block, warp = threadIdx.x / 32;
  u32 runs = ceil_div(shard.width, RUN), stripes = ceil_div(shard.skipped_rows + shard.rows, BLOCK);
  int column = block % runs * RUN + threadIdx.x % 32 * 16, stripe = block / runs % stripes;
  int top = stripe * BLOCK - shard.skipped_rows + warp * ROWS;
  i64 matrix = block / runs / stripes, offset = (matrix * shard.rows + top) * shard.width + column;
  bool valid = column < shard.width;
  auto is_own = [&](int i) { return valid && u32(top + i) < u32(shard.rows); };
  u8* tile = scales + shard.scales_at + (matrix * shard.tiles_down + stripe) * shard.tiles_across +
             column / BLOCK;

  uint4 cast[ROWS];
  const In* source = static_cast<const In*>(shard.input) + offset;
  u32 scale = cast_stripe(cast, source, shard.width, is_own, valid ? *tile : 0, scratch);
  if (valid && warp == 0 && column % BLOCK == 0) *tile = scale;
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    if (is_own(i))
      *reinterpret_cast<uint4*>(values + shard.values_at + offset + i * shard.width) = cast[i];
}
