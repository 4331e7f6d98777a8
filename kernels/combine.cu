// Sums each token's rows in fp32. A gather, not a scatter-add, so the order of the sum is fixed.
#include "mx.cuh"

template <class Out>
__global__ void __launch_bounds__(256)
    combine(const bf16* __restrict__ rows, const int* __restrict__ row_of, int top_k, Out* out,
            int tokens, int width) {
  RowRun at(width);
  if (at.row >= tokens) return;
  // Two vectors a lane, half a run apart, so that each load is contiguous across the warp.
  int column = at.run * RUN + threadIdx.x % 32 * 8;
  float sum[2][8] = {};
#pragma unroll 4
  for (int k = 0; k < top_k; ++k) {
    i64 row = row_of[at.row * top_k + k];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int own = column + half * RUN / 2;
      uint4 vector = load_vector(rows + row * width + own, row >= 0 && own < width);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[half][i] += element<bf16>(&vector.x, i);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half, column += RUN / 2) {
    if (column >= width) return;
    store8(out + at.row * width + column, sum[half]);
  }
}
