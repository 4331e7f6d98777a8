// Sums each token's replies in the outboxes of the ranks that it visited, in the order of
// `combine`.
#include "peers.cuh"

// An outbox holds a bf16 row for each of `ranks * capacity` visitors, and then its scores'
// gradients, which are zero for another rank's slots. `out` starts at `first_column` of rows as
// wide as the outboxes', and gets so many `columns`. Either result may be null.
template <class Out>
__global__ void __launch_bounds__(THREADS, 1)
    fetch_sums(const Outbox* __restrict__ outboxes, int ranks, int capacity,
               const int* __restrict__ rank_of, int tokens, int top_k, int width, int first_column,
               int columns, Out* __restrict__ out, float* __restrict__ score_grads) {
  extern __shared__ const bf16* replies[];  // each rank's, to this rank's first token
#pragma unroll 1
  for (int rank = threadIdx.x; rank < ranks; rank += THREADS)
    replies[rank] =
        outboxes[rank].at<bf16>(0) + outboxes[rank].seat * capacity * width + first_column;
  __syncthreads();

  for (int token = first_warp(); out && token < tokens; token += warps()) {
    const int* visited = rank_of + token * top_k;
#pragma unroll 1
    for (int column = threadIdx.x % 32 * 8; column < columns; column += 32 * 8) {
      i64 place = i64(token) * width + column;
      float sum[8] = {};
#pragma unroll 1
      for (int first = 0; first < top_k; first += IN_FLIGHT) {
        uint4 batch[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
          int rank = first + i < top_k ? visited[first + i] : -1;
          batch[i] = load_vector(replies[max(rank, 0)] + place, rank >= 0);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) accumulate(sum, batch[i]);
      }
      store8(out + place, sum);
    }
  }

  int slots = score_grads ? tokens * top_k : 0;
  for (int slot = blockIdx.x * THREADS + threadIdx.x; slot < slots; slot += gridDim.x * THREADS) {
    float sum = 0;
#pragma unroll 4
    for (int k = 0; k < top_k; ++k) {
      int rank = rank_of[slot - slot % top_k + k];
      Outbox outbox = outboxes[max(rank, 0)];
      const float* theirs = outbox.at<float>(i64(ranks) * capacity * width * sizeof(bf16));
      sum += rank < 0 ? 0 : __ldg(theirs + outbox.seat * capacity * top_k + slot);
    }
    score_grads[slot] = sum;
  }
}
