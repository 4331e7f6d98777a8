// Groups of consecutive rows.
#pragma once
#include "mx.cuh"

constexpr int PANEL = 128;

struct Groups {
  const int* ends;  // null when every group has `size` rows
  i64 count, size;

  __device__ int end(int group) const { return ends ? ends[group] : (group + 1) * int(size); }
  __device__ int start(int group) const { return group ? end(group - 1) : 0; }
  __device__ int rows() const { return end(count - 1); }

  __device__ void check(int group, int length) const {
    int first = start(group), last = end(group);
    bool offs_must_rise_from_0_to_at_most_the_length =
        0 <= first && first <= last && last <= length;
    assert(offs_must_rise_from_0_to_at_most_the_length);
  }

  __device__ int group_of(int row) const {
    int low = 0, high = count - 1;
    while (low < high) {
      int middle = (low + high) / 2;
      row < end(middle) ? high = middle : low = middle + 1;
    }
    return low;
  }
};

// Where a row's token lies in a list of 128, so that a gathering thread reads four at once.
__device__ inline u32 token_place(u32 row) { return row / 64 * 64 + row % 16 * 4 + row / 16 % 4; }

// In a transposed operand, every group starts a new panel and a new run. Leaving one spare per
// group gives each start a closed form, with no prefix sum.
__device__ inline int first_panel(int group, int start) { return start / PANEL + group; }
__device__ inline int first_run(int group, int start) { return start / RUN + group; }
