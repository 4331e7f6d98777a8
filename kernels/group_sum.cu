// Sums each group's rows in fp32, in a fixed order. A block takes 64 columns of one group.
#include "groups.cuh"

constexpr int THREADS = 512, COLUMNS = 64, ROWS = THREADS * 8 / COLUMNS;

__global__ void __launch_bounds__(THREADS)
    group_sum(const bf16* __restrict__ rows, Groups groups, float* out, int width) {
  __shared__ float partial[ROWS][COLUMNS];
  int across = ceil_div(width, COLUMNS), group = blockIdx.x / across;
  int first_column = blockIdx.x % across * COLUMNS, end = groups.end(group);
  int offset = threadIdx.x * 8 % COLUMNS, own_row = threadIdx.x * 8 / COLUMNS;
  int column = first_column + offset;
  float sum[8] = {};
#pragma unroll 4
  for (int row = groups.start(group) + own_row; row < end; row += ROWS)
    accumulate(sum, load_vector(rows + i64(row) * width + column, column < width));
#pragma unroll
  for (int i = 0; i < 8; ++i) partial[own_row][offset + i] = sum[i];
  __syncthreads();
  if (threadIdx.x >= min(COLUMNS, width - first_column)) return;
  float total = 0;
  for (int row = 0; row < ROWS; ++row) total += partial[row][threadIdx.x];
  out[i64(group) * width + first_column + threadIdx.x] = total;
}
