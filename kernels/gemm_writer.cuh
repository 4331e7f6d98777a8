// Writes the grouped GEMM's finished tiles through shared memory, one chunk of columns at a time.
//
// A warpgroup fills a buffer with its rows of a chunk, and a warp of its own hands that to TMA. The
// fence between the two is slow, and would hold up the warpgroup's next products.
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

// How many chunks of the tile a warpgroup writes.
template <class Out>
__device__ int chunks_of(const Tile& tile, const Problem& problem, int warpgroup) {
  int width = min(int(problem.n) - tile.column, TILE_N);
  return tile.rows > warpgroup * WARPGROUP_ROWS ? ceil_div(width, CHUNK<Out>) : 0;
}

template <Mode MODE, class Out>
struct Writer {
  Shared& shared;
  const Problem& problem;
  int warp;
  Cursor<1> turns{shared.out_rings[warp / 4]};
  int chunks = 0, row, column, rows;

  // Takes over a tile whose sum is complete.
  __device__ void accept(const Tile& tile) {
    chunks = chunks_of<Out>(tile, problem, warp / 4);
    row = tile.row + warp * WARP_ROWS, column = tile.column, rows = tile.rows - warp * WARP_ROWS;
  }

  __device__ void write(const float (&sum)[TILE_N / 2], int chunk) {
    if (chunk >= chunks) return;
    const float* x = sum + chunk * CHUNK<Out> / 2;
    u32 buffer = shared_address(shared.out[warp / 4]);
    u32 own = buffer + warp % 4 * WARP_ROWS * 128;
    if constexpr (MODE == SCATTER) {
      __syncwarp();
      fill_rows(x, own);
      __syncwarp();
      if (rows > 0) scatter(own, column + chunk * CHUNK<Out>);
    } else {
      turns.wait_empty();
      MODE == FLIPPED_GRAD ? fill_columns(x, buffer) : fill_rows(x, own);
      barrier_arrive(turns.full());
      turns.advance();
    }
  }

  __device__ void fill_rows(const float* x, u32 buffer) {
    int lane = threadIdx.x % 32;
    u32 to = buffer + (sizeof(Out) == 2 ? swizzled(lane % 16, lane / 16 * 16)
                                        : swizzled(lane / 4, lane % 4 * 8));
    asm volatile("" : "+r"(to));  // or all four addresses hold a register for good
#pragma unroll
    for (int i = 0; i < 4; ++i, x += CHUNK<Out> / 8) {
      if constexpr (sizeof(Out) == 2) {
        store_matrices(to ^ i * 32, pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]),
                       pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7]));
      } else {
        store_pair(to ^ i * 32, x[0], x[1]);
        store_pair((to ^ i * 32) + 8 * 128, x[2], x[3]);
      }
    }
  }

  // Transposed, a chunk is two boxes of 32 lines: in bf16 one under the other, and in fp32 side by
  // side.
  __device__ void fill_columns(const float* values, u32 buffer) {
    int lane = threadIdx.x % 32, byte = (warp % 4 * WARP_ROWS + lane / 4 * 2) * sizeof(Out);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      u32 to = buffer + swizzled(byte / 128 * BLOCK + lane % 4 * 2 + odd, byte % 128);
#pragma unroll
      for (int i = 0; i < CHUNK<Out> / 8; ++i, to += 8 * 128) {
        const float* x = values + i * 4 + odd;
        sizeof(Out) == 4 ? store_pair(to, x[0], x[2]) : store_word(to, pack_bf16(x[0], x[2]));
      }
    }
  }

  // TMA cannot, so eight lanes store each row.
  __device__ void scatter(u32 buffer, int first) {
    int lane = threadIdx.x % 32, own = first + lane % 8 * CHUNK<Out> / 8;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      int i = pass * 4 + lane / 8;
      i64 token = __ldg(problem.sources + row + min(i, rows - 1));
      uint4 bytes = load_shared(buffer + swizzled(i, lane % 8 * 16));
      Out* target = reinterpret_cast<Out*>(problem.out) + token * problem.n + own;
      if (i < rows && own < problem.n) __stcs(reinterpret_cast<uint4*>(target), bytes);
    }
  }
};

// One thread starts the stores of a buffer, whose first value is at `row` and `column`.
template <Mode MODE, class Out>
__device__ void store_chunk(const Outputs& outputs, const Problem& problem, u32 buffer, int group,
                            int row, int rows, int column) {
  constexpr bool WIDE = sizeof(Out) == 4;
  bool add = WIDE && problem.accumulate;
  int above = group * int(problem.rows_per_group);
  if constexpr (MODE == FLIPPED_GRAD) {
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      u32 stripe = u32(column) / BLOCK + (WIDE ? 0 : box), split = problem.parts - 1;
      int4 at = {row + (WIDE ? box * BLOCK : 0), above + int(stripe >> split) * BLOCK, 0, 0};
      if (stripe * BLOCK < u32(problem.n))
        tma_store(outputs.maps[stripe & split], at, buffer + box * BLOCK * 128, add);
    }
  } else {  // the box of GRAD's map is eight even rows, then eight odd ones
#pragma unroll
    for (int i = 0; i < WARPGROUP_ROWS && i < rows; i += WARP_ROWS) {
      int4 at = MODE == GRAD ? int4{column, 0, above + row + i, 0}
                             : clipped(column, row + i, min(rows - i, WARP_ROWS));
      tma_store(outputs.maps[0], at, buffer + i * 128, add);
    }
  }
}

template <Mode MODE, class Out>
__device__ void store(Shared& shared, const Outputs& outputs, const Problem& problem,
                      int warpgroup) {
  Cursor<1> turns{shared.out_rings[warpgroup]};
  for (Cursor<AHEAD> tiles{shared.tile_ring};;) {
    tiles.wait_full();
    Tile tile = shared.tiles[tiles.slot];
    tiles.pop();
    if (tile.depth < 0) return;
    int top = warpgroup * WARPGROUP_ROWS, chunks = chunks_of<Out>(tile, problem, warpgroup);
#pragma unroll 1
    for (int chunk = 0; MODE != SCATTER && chunk < chunks; ++chunk, turns.advance()) {
      turns.wait_full();
      if (elect()) {
        fence_for_tma();
        store_chunk<MODE, Out>(outputs, problem, shared_address(shared.out[warpgroup]), tile.group,
                               tile.row + top, tile.rows - top, tile.column + chunk * CHUNK<Out>);
        tma_store_wait();
        barrier_arrive(turns.empty());
      }
      __syncwarp();
    }
  }
}
