// Groups of consecutive rows, and where each lies in a transposed operand.
//
// A transposed operand is [panels, columns, 128]: 128 rows to a panel, so that a GEMM stage is one
// contiguous read. Its scales are [runs, columns / 32]. Every group starts a new panel and a new
// run. Leaving one spare per group gives each start a closed form, with no prefix sum.
#pragma once
#include "mx.cuh"

constexpr int PANEL = 128;

struct Groups {
  const int* ends;  // null when every group has `size` rows
  i64 count, size;

  __device__ int end(int group) const { return ends ? ends[group] : (group + 1) * int(size); }
  __device__ int start(int group) const { return group ? end(group - 1) : 0; }

  __device__ int group_of(int row) const {
    int low = 0, high = count - 1;
    while (low < high) {
      int middle = (low + high) / 2;
      row < end(middle) ? high = middle : low = middle + 1;
    }
    return low;
  }
};

__device__ inline int first_panel(int group, int start) { return start / PANEL + group; }
__device__ inline int first_run(int group, int start) { return start / RUN + group; }
