// Zeroes the rows past the last group, and touches no others. A row is `vectors` times 16 bytes.
#include "groups.cuh"

__global__ void __launch_bounds__(256)
    clear_tail(uint4* out, Groups groups, i64 rows, i64 vectors) {
  i64 first = groups.end(groups.count - 1) * vectors + blockIdx.x * blockDim.x + threadIdx.x;
  for (i64 i = first; i < rows * vectors; i += gridDim.x * blockDim.x) out[i] = {};
}
