// The transposed operand of Hopper's weight gradient.
//
// Its values are [panels, columns, 128]: 128 rows to a panel, so that a GEMM stage is one
// contiguous read. Its scales are [runs, columns / 32], with 512 rows to a run. The GEMM's other
// operand, the partner, stays in rows with one scale each. Those scales lie along the contraction,
// so they are multiplied into this operand.
//
// If the partner holds tokens, a list [panels, 128] names the one for each row; see `token_place`.
// A group's last panel is filled up with zeros, and its list with its last token.
#pragma once
#include "groups.cuh"
#include "transpose.cuh"

// Which of 16 rows lies at place i of a panel: the order in which ldmatrix delivers the partner's.
__device__ constexpr int row_at(int i) { return i / 4 * 2 + i % 2 + i / 2 % 2 * 8; }

// A product of scales is the sum of these less 127, and may lie outside e8m0 until `to_scale`.
__device__ inline int foldable(u32 scale) { return scale == NAN_SCALE ? 2 * NAN_SCALE : scale; }
__device__ inline int to_scale(int folded) { return min(max(folded, 0), int(NAN_SCALE)); }

struct Run {
  int group, first_row, rows, panel;  // no rows in a spare run

  // Where the list of tokens names that of the run's row i.
  __device__ i64 listed(int i) const { return i64(panel) * PANEL + token_place(i); }
};

// The whole block searches together.
__device__ inline Run find_run(const Groups& groups, int number) {
  __shared__ Run run;
  bool found = false;
  for (int group = threadIdx.x; group < groups.count; group += blockDim.x) {
    int start = groups.start(group), size = groups.end(group) - start;
    int skipped = (number - first_run(group, start)) * RUN;
    if (skipped < 0 || skipped >= size) continue;
    found = true;
    run = {group, start + skipped, min(size - skipped, RUN),
           first_panel(group, start) + skipped / PANEL};
  }
  return __syncthreads_or(found) ? run : Run{};
}

// The folded scales of 16 rows, read from shared memory in two loads.
struct SixteenScales {
  uint4 words[2];
  __device__ SixteenScales(const short* from)
      : words{reinterpret_cast<const uint4*>(from)[0], reinterpret_cast<const uint4*>(from)[1]} {}
  __device__ int operator()(int i) const { return short((&words[0].x)[i / 2] >> i % 2 * 16); }
};

// Moves 16 rows, in the order of `row_at`, from their own scales to `scale` and stores the columns.
__device__ inline void store_columns(uint4 (&rows)[16], const SixteenScales& own, int scale,
                                     u8* target) {
#pragma unroll
  for (int i = 0; i < 16; ++i) rows[i] = rescale16(rows[i], own(row_at(i)), scale);
  for_each_column(
      rows, [&](int j, uint4 bytes) { *reinterpret_cast<uint4*>(target + j * PANEL) = bytes; });
}
