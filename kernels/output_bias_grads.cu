// The output bias's gradient, and its terms of the scores' gradients, in one read of each row's
// token. A block takes 128 columns of one expert, and sums its rows in a fixed order.
#include "output_bias.cuh"

constexpr int THREADS = 512, COLUMNS = 128, LANES = COLUMNS / 16, ROWS = THREADS / LANES;

template <class In>
__device__ void read16(float (&x)[16], const MX& input, i64 token, int column, bool valid) {
  const In* from = reinterpret_cast<const In*>(input.values) + token * input.value_stride + column;
  if constexpr (sizeof(In) == 1) {
    uint4 bytes = load_vector(from, valid);
    u32 scale = valid ? __ldg(input.scales + token * input.scale_stride + column / BLOCK) : 0;
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      float2 pair = unpack_e4m3((&bytes.x)[i / 4] >> i % 4 * 8);
      x[i] = pair.x * scale_to_float(scale), x[i + 1] = pair.y * scale_to_float(scale);
    }
  } else {
    load16(x, from, valid);
  }
}

// `terms` is [pieces of the width, rows], for sum_scores.
template <class In>
__global__ void __launch_bounds__(THREADS)
    output_bias_grads(MX grad, const __grid_constant__ OutputBias bias,
                      const int* __restrict__ slot_of, u32 top_k, int width, float* out,
                      float* __restrict__ terms, i64 rows) {
  __shared__ float partial[ROWS][COLUMNS + 1];
  int pieces = ceil_div(width, COLUMNS), group = blockIdx.x / pieces, piece = blockIdx.x % pieces;
  int lane = threadIdx.x % LANES, own_row = threadIdx.x / LANES;
  int column = piece * COLUMNS + lane * 16, end = bias.groups.end(group);
  float own_bias[16], sum[16] = {};
  load16(own_bias, bias.values + i64(group) * width + column, column < width);
#pragma unroll 4
  for (int top = bias.groups.start(group); top < end; top += ROWS) {
    int row = top + own_row;
    u32 slot = __ldg(slot_of + min(row, end - 1));
    float x[16], share = row < end ? bias.share(slot) : 0, dot = 0;
    read16<In>(x, grad, slot / top_k, column, row < end && column < width);
#pragma unroll
    for (int i = 0; i < 16; ++i) sum[i] += share * x[i], dot += x[i] * own_bias[i];
#pragma unroll
    for (int step = LANES / 2; step; step /= 2) dot += __shfl_xor_sync(ALL_LANES, dot, step);
    if (terms && lane == 0 && row < end) terms[piece * rows + row] = dot;
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) partial[own_row][lane * 16 + i] = sum[i];
  __syncthreads();
  if (threadIdx.x >= min(COLUMNS, width - piece * COLUMNS)) return;
  float total = 0;
  for (int row = 0; row < ROWS; ++row) total += partial[row][threadIdx.x];
  out[i64(group) * width + piece * COLUMNS + threadIdx.x] = total;
}
