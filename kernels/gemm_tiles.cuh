// The grouped GEMM's problems, and the order in which a block meets its tiles.
#pragma once
#include "groups.cuh"

// For each group, with K the contraction:
//   ROWS          out = a @ b.T, for rows a [M, K] grouped along M and weights b [groups, N, K]
//   SCATTER       the same, but each token has one row, which is written to that token in out
//   GRAD          out [groups, M, N] = a.T @ b, for rows a [K, M] grouped along K, and b in panels
//   FLIPPED_GRAD  the same, but out is [groups, N, M]
// With GATHER, a holds tokens, and each row is read from its token.
enum Mode { ROWS, SCATTER, GRAD, FLIPPED_GRAD };

__device__ constexpr bool is_grad(Mode mode) { return mode == GRAD || mode == FLIPPED_GRAD; }

// An accumulator and an fp32 sum of 64 x 192 are the most that fits a warpgroup's registers.
constexpr int TILE_M = 128, TILE_N = 192, TILE_K = PANEL;
constexpr int WARPGROUP_ROWS = 64;

struct Problem {
  Groups groups;
  i64 m, n, k;
  MX a, b;
  const int* sources;  // each row's slot, or for a weight gradient the tokens of panels.cuh
  i64 top_k;
  u8* out;
  // FLIPPED_GRAD deals its rows to one or two outputs, 32 at a time.
  i64 parts, rows_per_group, accumulate;
  u32* counters;  // two zeros, which the kernel leaves as it found them; see `claim`
  i64 a_rows;     // for `is_near`
};

// An integer division takes products of 64 bits, each of which stalls the tensor cores for about
// six cycles. Below 2^20, the error of an approximate one cannot reach the next integer.
__device__ inline u32 quotient(u32 a, u32 b) {
  if (a < 1 << 20) [[likely]]
    return __fdividef(a + 0.5f, b);
  return a / b;
}

struct alignas(16) Tile {
  int group, row, column;
  int rows;      // how many are real; 0 for the filler that completes a pair
  int depth;     // along K; 0 gives a tile of zeros, and -1 ends the kernel
  int start;     // the group's first row
  int shares_b;  // with the other block of the pair
};

// Tiles are numbered group by group, and the two blocks of a cluster take neighbouring numbers.
// Within a group they run down a band of rows, then across: the blocks at work cover a near
// square, which keeps operands in the L2 cache, and a pair nearly always shares its tile of b.
template <Mode MODE>
struct Scheduler {
  static constexpr int BAND = 16;
  const Problem& problem;
  int first = 0;  // the number of the current group's first tile
  int group = -1, start = 0, end = 0, tiles_down = 0, tiles = 0;

  // The numbers must rise from call to call.
  __device__ Tile find(int number) {
    int tiles_across = ceil_div(problem.n, TILE_N);
    // The rows from the last group up to m, if any, are one more, with nothing to multiply.
    int last_group = problem.groups.count - is_grad(MODE);
    while (number - first >= tiles + tiles % 2) {
      if (group == last_group) return {0, 0, 0, 0, -1, 0, 0};
      first += tiles + tiles % 2, ++group, start = end;
      end = group < problem.groups.count ? problem.groups.end(group) : max(int(problem.m), start);
      tiles_down = ceil_div(is_grad(MODE) ? problem.m : end - start, TILE_M);
      tiles = tiles_down * tiles_across;
    }

    // A pair keeps step, so tiles with rows for only one warpgroup come last, and pair with each
    // other. With two or four tiles down, that would cost too many pairs their shared b.
    bool ends_short = !is_grad(MODE) && (end - start - 1) % TILE_M < WARPGROUP_ROWS;
    int tall = tiles_down - (ends_short && (tiles_down % 2 || tiles_down > 4));
    int bands = ceil_div(max(tall, 1), BAND);
    int band = 2 * quotient(tall + 2 * bands - 1, 2 * bands);  // even, and all alike
    auto place = [&](int number) {                             // across, then down
      number = min(number, tiles - 1);
      if (!is_grad(MODE) && number >= tall * tiles_across)
        return int2{number - tall * tiles_across, tall};
      int top = quotient(number, band * tiles_across) * band, height = min(band, tall - top);
      number -= top * tiles_across;
      int across = quotient(number, height);
      return int2{across, top + number - across * height};
    };
    int index = number - first;
    int2 own = place(index);
    int depth = is_grad(MODE) ? end - start : group < problem.groups.count ? problem.k : 0;
    int row = own.y * TILE_M + (is_grad(MODE) ? 0 : start);
    int rows = index < tiles ? min(TILE_M, (is_grad(MODE) ? int(problem.m) : end) - row) : 0;
    bool shares_b = own.x == place(index ^ 1).x;
    return {group, row, own.x * TILE_N, rows, depth, start, shares_b};
  }
};
