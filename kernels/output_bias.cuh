// The bias on each expert's output. It is linear, so it is added to a token's sum.
#pragma once
#include "groups.cuh"

struct OutputBias {
  const float* values;  // [groups, width]
  const float* scores;  // by slot; null if they scale the expert's input
  Groups groups;

  __device__ float share(int slot) const { return scores ? __ldg(scores + slot) : 1; }
};
