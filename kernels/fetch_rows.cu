// Copies the tokens that chose this rank's experts from their owners' outboxes. A warp takes 32
// tokens of one owner, and a word of `present` has a bit for each.
#include "peers.cuh"

// Each token's scores and then its global ids lie behind an outbox's rows. With no `scores`, they
// have been read before, and `present` holds the result.
struct Choices {
  float* scores;
  int* ids;
  int top_k, experts_per_rank;
};

// Returns which of the 32 tokens have an expert here.
__device__ u32 read_choices(const Choices& choices, const int* __restrict__ theirs, int seat,
                            i64 visitor) {
  u32 top_k = choices.top_k, mask = 0;
#pragma unroll 4
  for (u32 slot = threadIdx.x % 32; slot < 32 * top_k; slot += 32) {
    u32 token = slot / top_k;
    int score = __ldg(theirs + token * top_k + slot);
    int id = __ldg(theirs + token * top_k + top_k + slot) - seat * choices.experts_per_rank;
    bool is_here = u32(id) < u32(choices.experts_per_rank);
    choices.scores[visitor * top_k + slot] = __int_as_float(score);
    choices.ids[visitor * top_k + slot] = is_here ? id : -1;
    mask |= u32(is_here) << token;
  }
  return __reduce_or_sync(ALL_LANES, mask);
}

// An outbox has room for so many `tokens`, a multiple of 32, each of so many 16-byte `vectors`.
__global__ void __launch_bounds__(THREADS, 1)
    fetch_rows(const Outbox* __restrict__ outboxes, int ranks, int tokens, int vectors,
               uint4* __restrict__ out, u32* present, const __grid_constant__ Choices choices) {
  int lane = threadIdx.x % 32;
  for (int chunk = first_warp(); chunk < ranks * tokens / 32; chunk += warps()) {
    int owner = chunk % ranks, first = chunk / ranks * 32;  // so that all links work at once
    Outbox outbox = outboxes[owner];
    i64 visitor = i64(owner) * tokens + first;
    u32 mask;
    if (choices.scores) {
      const int* theirs = outbox.at<int>(i64(tokens) * vectors * 16) + first * 2ll * choices.top_k;
      mask = read_choices(choices, theirs, outbox.seat, visitor);
      if (lane == 0) present[visitor / 32] = mask;
    } else {
      mask = present[visitor / 32];
    }

    for (; mask; mask &= mask - 1) {
      int token = __ffs(mask) - 1;
      const uint4* from = outbox.at<uint4>(0) + i64(first + token) * vectors;
      uint4* to = out + (visitor + token) * vectors;
#pragma unroll 1
      for (int start = lane; start < vectors; start += 32 * IN_FLIGHT) {
        uint4 batch[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
          batch[i] = load_vector(from + start + i * 32, start + i * 32 < vectors);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
          if (start + i * 32 < vectors) to[start + i * 32] = batch[i];
      }
    }
  }
}
