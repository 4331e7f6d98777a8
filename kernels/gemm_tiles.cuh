// The grouped GEMM's problems, and the order in which a block meets its tiles.
#pragma once
#include "groups.cuh"

// out = a @ b.T for each group, with K the contraction:
//   ROWS         a is rows [M, K], grouped along M;  b is weights [groups, N, K]
//   GATHER       the same, but a holds tokens, and each row is read from its token
//   SCATTER      the same, but each token has one row, which is written to that token in out
//   WEIGHT_GRAD  a and b are transposed rows, grouped along K;  out is [groups, M, N]
enum Mode { ROWS, GATHER, SCATTER, WEIGHT_GRAD };

// An accumulator and an fp32 sum of 64 x 192 are the most that fits a warpgroup's registers.
constexpr int TILE_M = 128, TILE_N = 192, TILE_K = PANEL;

struct Problem {
  Groups groups;
  i64 m, n, k;
  MX a, b;
  const int* slot_of;
  i64 top_k;
  u8* out;
  // WEIGHT_GRAD deals its rows to one or two outputs, 32 at a time.
  i64 parts, rows_per_group, accumulate;
};

struct alignas(16) Tile {
  int group, row, column;
  int rows;       // how many are real; 0 for the filler that completes a pair
  int steps;      // along K; 0 gives a tile of zeros, and -1 ends the kernel
  int start;      // the group's first row
  bool shares_b;  // with the other block of the pair
};

// Tiles are numbered group by group, and the two blocks of a cluster take neighbouring numbers.
// Within a group they run down a band of rows, then across: the blocks at work cover a near
// square, which keeps operands in the L2 cache, and a pair nearly always shares its tile of b.
template <Mode MODE>
struct Scheduler {
  static constexpr int BAND = 16;
  const Problem& problem;
  int index = int(blockIdx.x) - int(gridDim.x);  // counted from the current group's first tile
  int group = -1, start = 0, end = 0, tiles_down = 0, tiles = 0;

  __device__ Tile next() {
    int tiles_across = ceil_div(problem.n, TILE_N);
    // The rows past the last group are one more group, with nothing to multiply.
    int last_group = problem.groups.count - (MODE == WEIGHT_GRAD);
    for (index += gridDim.x; index >= tiles + tiles % 2;) {
      if (group == last_group) return {.steps = -1};
      index -= tiles + tiles % 2, ++group, start = end;
      end = group < problem.groups.count ? problem.groups.end(group) : problem.m;
      tiles_down = ceil_div(MODE == WEIGHT_GRAD ? problem.m : end - start, TILE_M);
      tiles = tiles_down * tiles_across;
    }

    int band = ceil_div(tiles_down, 2 * ceil_div(tiles_down, BAND)) * 2;  // even, and all alike
    auto place = [&](int number) {                                        // across, then down
      number = min(number, tiles - 1);
      int top = number / (band * tiles_across) * band, height = min(band, tiles_down - top);
      number -= top * tiles_across;
      return int2{number / height, top + number % height};
    };
    int2 own = place(index);
    int depth = MODE == WEIGHT_GRAD ? end - start : group < problem.groups.count ? problem.k : 0;
    int row = own.y * TILE_M + (MODE == WEIGHT_GRAD ? 0 : start);
    int rows = index < tiles ? min(TILE_M, (MODE == WEIGHT_GRAD ? int(problem.m) : end) - row) : 0;
    bool shares_b = own.x == place(index ^ 1).x;
    return {group, row, own.x * TILE_N, rows, ceil_div(depth, TILE_K), start, shares_b};
  }
};
