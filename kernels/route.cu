// A stable counting sort of slots by expert, in two launches. A warp takes one chunk of slots.
// The first launch fills counts[expert][chunk]. The second reads their running total, and PLACEs.
#include "mx.cuh"

constexpr int BATCH = 8;  // loads in flight

template <class Id, bool PLACE>
__global__ void __launch_bounds__(32)
    route(const Id* __restrict__ ids, int slots, int chunk_size, int experts, int least_id,
          int* counts, int* ends, int* slot_of, int* row_of, int rows) {
  extern __shared__ int cursor[];
  int lane = threadIdx.x, chunk = blockIdx.x, chunks = gridDim.x;
#pragma unroll 4
  for (int expert = lane; expert < experts; expert += 32) {
    int index = expert * chunks + chunk;
    cursor[expert] = PLACE && index ? counts[index - 1] : 0;
  }
  __syncwarp();

  int last = min((chunk + 1) * chunk_size, slots);
  for (int first = chunk * chunk_size + lane; first - lane < last; first += BATCH * 32) {
    Id batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      batch[i] = first + i * 32 < last ? ids[first + i * 32] : least_id;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      int slot = first + i * 32;
      bool expert_id_is_in_range = batch[i] >= least_id && batch[i] < experts;
      assert(expert_id_is_in_range);
      int expert = expert_id_is_in_range && slot < last ? batch[i] : -1;
      u32 peers = __match_any_sync(ALL_LANES, expert);
      int row = expert < 0 ? -1 : cursor[expert] + __popc(peers & ((1u << lane) - 1));
      __syncwarp();
      if (expert >= 0 && peers >> lane == 1) cursor[expert] = row + 1;  // the last of its peers
      __syncwarp();
      if (!PLACE || slot >= last) continue;
      assert(row < rows);
      row_of[slot] = row;
      if (row >= 0 && row < rows) slot_of[row] = slot;
    }
  }

  for (int expert = lane; expert < experts; expert += 32) {
    if (!PLACE) counts[expert * chunks + chunk] = cursor[expert];
    if (PLACE && chunk == chunks - 1) ends[expert] = cursor[expert];
  }
}
