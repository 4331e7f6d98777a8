// Sums each token's rows in fp32. A gather, not a scatter-add, so the order of the sum is fixed.
#include "output_bias.cuh"

constexpr int ROWS_AT_ONCE = 2;

// If `sparse`, a token with no rows is left unwritten.
template <class Out, bool BIASED>
__global__ void __launch_bounds__(256)
    combine(const bf16* __restrict__ rows, const int* __restrict__ row_of, int top_k, Out* out,
            int out_stride, int tokens, int width, int sparse,
            const __grid_constant__ OutputBias bias) {
  RowRun at(width);
  if (at.row >= tokens) return;
  // Two vectors a lane, half a run apart, so that each load is contiguous across the warp.
  int column = at.run * RUN + threadIdx.x % 32 * 8;
  float sum[2][8] = {};
  bool is_wanted = !sparse;
  // Under expert parallelism most slots have no row, so the lanes first find those that do.
#pragma unroll 1
  for (int k = threadIdx.x % 32; k / 32 * 32 < top_k; k += 32) {
    int own_row = k < top_k ? row_of[at.row * top_k + k] : -1;
#pragma unroll 1
    for (u32 left = __ballot_sync(ALL_LANES, own_row >= 0); left; is_wanted = true) {
      uint4 vectors[ROWS_AT_ONCE][2];
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; ++i, left &= left - 1) {
        const bf16* row = rows + i64(__shfl_sync(ALL_LANES, own_row, __ffs(left) - 1)) * width;
#pragma unroll
        for (int half = 0, own = column; half < 2; ++half, own += RUN / 2)
          vectors[i][half] = load_vector(row + own, left && own < width);
      }
#pragma unroll
      for (int i = 0; i < 2 * ROWS_AT_ONCE; ++i) accumulate(sum[i % 2], vectors[i / 2][i % 2]);
    }
  }
#pragma unroll 1
  for (int k = 0; BIASED && k < top_k; ++k) {
    int slot = at.row * top_k + k, row = row_of[slot];
    if (row < 0) continue;
    const float* first = bias.values + i64(bias.groups.group_of(row)) * width + column;
    float share = bias.share(slot);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int offset = i / 2 * RUN / 2 + i % 2 * 4;
      uint4 four = load_vector(first + offset, column + offset < width);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum[i / 2][i % 2 * 4 + j] += share * element<float>(&four.x, j);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half, column += RUN / 2) {
    if (column >= width || !is_wanted) return;
    store8(out + at.row * out_stride + column, sum[half]);
  }
}
