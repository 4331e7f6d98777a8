// Writes the grouped GEMM's finished tiles through shared memory, one chunk of columns at a time.
//
// Of each 8 columns, lane 4g + t holds 2t and 2t + 1 in two of its warp's 16 rows. Those are g and
// g + 8, or in a weight gradient 2g and 2g + 1.
#pragma once
#include "gemm_producer.cuh"

template <class Out>
constexpr int CHUNK = 128 / sizeof(Out);

struct Outputs {
  TensorMap maps[2];
};

// Each warp writes its own rows.
template <Mode MODE, class Out>
struct Writer {
  Shared& shared;
  const Outputs& outputs;
  const Problem& problem;
  int warp;
  int row, column, rows = 0;

  // Takes over a tile whose sum is complete.
  __device__ void accept(const Tile& tile) {
    row = tile.row + warp * WARP_ROWS, column = tile.column;
    rows = min(tile.rows - warp * WARP_ROWS, WARP_ROWS);
    if (MODE == GRAD) row += tile.group * int(problem.rows_per_group);
  }

  __device__ void write(const float (&sum)[TILE_N / 2], int chunk) {
    int lane = threadIdx.x % 32, first = column + chunk * CHUNK<Out>;
    if (rows <= 0 || first >= int(problem.n)) return;
    u32 buffer = shared_address(shared.out[warp]);
    if (MODE != SCATTER) tma_store_wait();
    __syncwarp();
    u32 to = buffer + (sizeof(Out) == 2 ? swizzled(lane % 16, lane / 16 * 16)
                                        : swizzled(lane / 4, lane % 4 * 8));
    asm volatile("" : "+r"(to));  // or all four addresses hold a register for good
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* x = sum + (chunk * 4 + i) * CHUNK<Out> / 8;
      if constexpr (sizeof(Out) == 2) {
        store_matrices(to ^ i * 32, pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]),
                       pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7]));
      } else {
        store_pair(to ^ i * 32, x[0], x[1]);
        store_pair((to ^ i * 32) + 8 * 128, x[2], x[3]);
      }
    }
    if (MODE != SCATTER) fence_for_tma();
    __syncwarp();

    if constexpr (MODE == SCATTER) {  // TMA cannot, so eight lanes store each row
      int own = first + lane % 8 * CHUNK<Out> / 8;
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        int i = pass * 4 + lane / 8;
        i64 token = __ldg(problem.sources + row + min(i, rows - 1));
        uint4 bytes = load_shared(buffer + swizzled(i, lane % 8 * 16));
        Out* target = reinterpret_cast<Out*>(problem.out) + token * problem.n + own;
        if (i < rows && own < problem.n) __stcs(reinterpret_cast<uint4*>(target), bytes);
      }
    } else if (elect()) {  // the box of GRAD's map is eight even rows, then eight odd ones
      int4 at = MODE == GRAD ? int4{first, 0, row, 0} : clipped(first, row, rows);
      tma_store(outputs.maps[0], at, buffer, sizeof(Out) == 4 && problem.accumulate);
    }
  }
};

// A warp's rows are too few for a line of the transposed result, so a warpgroup writes together.
// A chunk is two boxes of 32 lines: in bf16 one under the other, and in fp32 side by side.
template <class Out>
struct Writer<FLIPPED_GRAD, Out> {
  Shared& shared;
  const Outputs& outputs;
  const Problem& problem;
  int warp;
  int group = -1, row, column;

  __device__ void accept(const Tile& tile) {
    group = tile.rows > warp / 4 * 64 ? tile.group : -1;
    row = tile.row + warp / 4 * 64, column = tile.column;
  }

  __device__ void write(const float (&sum)[TILE_N / 2], int chunk) {
    constexpr bool WIDE = sizeof(Out) == 4;
    int lane = threadIdx.x % 32, first = column + chunk * CHUNK<Out>;
    if (group < 0 || first >= int(problem.n)) return;
    u32 buffer = shared_address(shared.out[warp / 4 * 4]);
    tma_store_wait();
    warpgroup_sync(warp / 4);
    int byte = (warp % 4 * WARP_ROWS + lane / 4 * 2) * sizeof(Out);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      u32 to = buffer + swizzled(byte / 128 * BLOCK + lane % 4 * 2 + odd, byte % 128);
#pragma unroll
      for (int i = 0; i < CHUNK<Out> / 8; ++i, to += 8 * 128) {
        const float* x = sum + chunk * CHUNK<Out> / 2 + i * 4 + odd;
        WIDE ? store_pair(to, x[0], x[2]) : store_word(to, pack_bf16(x[0], x[2]));
      }
    }
    fence_for_tma();
    warpgroup_sync(warp / 4);

    u32 box = warp % 4, stripe = u32(first) / BLOCK + (WIDE ? 0 : box), split = problem.parts - 1;
    if (box > 1 || stripe * BLOCK >= u32(problem.n) || !elect()) return;
    int line = group * int(problem.rows_per_group) + (stripe >> split) * BLOCK;
    tma_store(outputs.maps[stripe & split], {row + (WIDE ? int(box) * BLOCK : 0), line, 0, 0},
              buffer + box * BLOCK * 128, WIDE && problem.accumulate);
  }
};
