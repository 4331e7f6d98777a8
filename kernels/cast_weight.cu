// The weight cast: round to bf16, then scale in 32x32 tiles. One read of the weight gives the
// operand of the forward GEMM, `plain`, and that of the input gradient, `transposed`.
//
// With TIE, tiles then move to the largest scale in their run, along either operand's rows. Doing
// that as a second step makes the result the same when `In` is e4m3: tiles cast on another rank.
// A block takes 512 columns, a run of `plain`. Four blocks of 128 rows make a run of `transposed`.
#include "ptx.cuh"
#include "stripe.cuh"
#include "transpose.cuh"

struct Part {
  MX matrix;
  i64 expert_stride, expert_scale_stride;
};

// One stripe of 32 rows in exact tiles. Returns the scale of this lane's tile.
template <class In>
__device__ u32 exact_stripe(uint4 (&values)[ROWS], const Part& part, i64 expert, i64 stripe,
                            int column, bool valid, u8 (&scratch)[TILES][WARPS]) {
  const MX& in = part.matrix;
  int warp = threadIdx.x / 32;
  const In* source = reinterpret_cast<const In*>(in.values) + expert * part.expert_stride +
                     (stripe * BLOCK + warp * ROWS) * in.value_stride + column;
  if constexpr (sizeof(In) == 1) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) values[i] = load_vector(source + i * in.value_stride, valid);
    i64 at = expert * part.expert_scale_stride + stripe * in.scale_stride + column / BLOCK;
    return valid ? __ldg(in.scales + at) : 0;
  } else {
    return cast_stripe(values, source, in.value_stride, [=](int) { return valid; }, 0, scratch);
  }
}

// The outputs take a stripe from each of the `parts` in turn. `plain` may be null.
template <class In, bool TIE, bool TRANSPOSE>
__global__ void __cluster_dims__(TRANSPOSE ? (TIE ? 4 : 1) : 1)
    __launch_bounds__(WARPS * 32, sizeof(In) == 4 ? 2 : 3)
        cast_weight(const __grid_constant__ Part first, const __grid_constant__ Part second,
                    u32 parts, MX plain, MX transposed, int stripes, int width) {
  constexpr int STRIPES = TRANSPOSE ? 4 : 1, PEERS = TRANSPOSE ? 4 : 1;
  extern __shared__ uint4 exact[][32];  // swizzled, so that neither way of reading it conflicts
  __shared__ alignas(8) u8 scratch[STRIPES][TILES][WARPS];
  __shared__ alignas(4) u8 scales[TILES][4];
  auto vector = [&](int row, int index) -> uint4& { return exact[row][index ^ row / 16]; };

  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  // The peers cover one square of the weight, each with its own stripes.
  u32 across = ceil_div(width, RUN), down = ceil_div(stripes, STRIPES * PEERS);
  u32 square = blockIdx.x / PEERS;
  int expert = square / across / down;
  int top = square / across % down * STRIPES * PEERS, left = square % across * RUN;
  int first_stripe = top + blockIdx.x % PEERS * STRIPES;
  int own_stripes = min(stripes - first_stripe, STRIPES);
  if (own_stripes <= 0) return;

  // Cast into shared memory.
  int column = left + lane * 16;
#pragma unroll(sizeof(In) == 1 ? STRIPES : 1)
  for (int s = 0; s < STRIPES; ++s) {
    u32 stripe = first_stripe + s;
    uint4 values[ROWS];
    u32 scale = exact_stripe<In>(values, stripe & (parts - 1) ? second : first, expert,
                                 stripe >> (parts - 1), column, column < width && s < own_stripes,
                                 scratch[s]);
    if (warp == 0 && lane % 2 == 0) scales[lane / 2][s] = scale;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) vector(s * BLOCK + warp * ROWS + i, lane) = values[i];
  }
  __syncthreads();
  if (TIE && TRANSPOSE) cluster_arrive();  // before any global store, which it would wait for

  // Write `plain`: a warp holds a whole run of each of its rows.
  for (int s = 0; plain.values && s < own_stripes; ++s) {
    u32 own = scales[lane / 2][s], scale = TIE ? warp_max(own) : own;
    if (column >= width) continue;
    i64 stripe = i64(expert) * stripes + first_stripe + s;
    u8* target = plain.values + (stripe * BLOCK + warp * ROWS) * width + column;
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      uint4 values = vector(s * BLOCK + warp * ROWS + i, lane);
      *reinterpret_cast<uint4*>(target + i * width) = TIE ? rescale16(values, own, scale) : values;
    }
    if (warp == 0 && lane % 2 == 0)
      plain.scales[stripe * plain.scale_stride + column / BLOCK] = scale;
  }

  // Write `transposed`: a thread takes 16 x 16 values, and the peers hold the rest of its run.
  if constexpr (TRANSPOSE) {
    int row = lane % 8 * 16, index = warp * 4 + lane / 8, s = row / BLOCK;
    u32 own = scales[index / 2][s], scale = own;
    if (TIE) {
      cluster_wait();  // then read the four stripes' scales of each peer as one word
#pragma unroll
      for (int peer = 0; peer < PEERS; ++peer)
        if (top + peer * STRIPES < stripes)
          scale = __vmaxu4(scale, load_from(shared_address(scales[index / 2]), peer));
      scale = max(max(scale & 255, scale >> 8 & 255), max(scale >> 16 & 255, scale >> 24));
    }
    i64 out_row = i64(expert) * width + left + index * 16;
    bool valid = left + index * 16 < width && s < own_stripes;
    if (valid && index % 2 == 0 && row % BLOCK == 0)
      transposed.scales[out_row / BLOCK * stripes + first_stripe + s] = scale;

    u8* target = transposed.values + out_row * stripes * BLOCK + first_stripe * BLOCK + row;
#pragma unroll 1
    for (int half = 0; valid && half < 2; ++half) {  // eight columns at a time, to spare registers
      uint2 values[16];
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
        auto piece = [&](int i) { return reinterpret_cast<uint2*>(&vector(row + i, index))[half]; };
        uint4 two = {piece(i).x, piece(i).y, piece(i + 1).x, piece(i + 1).y};
        if (TIE) two = rescale16(two, own, scale);
        values[i] = {two.x, two.y}, values[i + 1] = {two.z, two.w};
      }
      for_each_column(values, [&](int, uint4 bytes) {
        *reinterpret_cast<uint4*>(target) = bytes;
        target += stripes * BLOCK;
      });
    }
    if (TIE) cluster_arrive<true>(), cluster_wait();  // a block must outlive its peers' reads
  }
}
