// The grouped GEMM's shared memory, and the roles that fill its stages.
//
// Beside busy tensor cores, a warp runs one instruction in about six cycles, and a stage lasts 768.
// So each job has warps of its own: one schedules tiles, one starts TMA loads, and four gather.
// Any instruction that uses a lane's registers also stalls the tensor cores, so the loops are lean.
#pragma once
#include "gemm_tiles.cuh"
#include "ptx.cuh"

constexpr int STAGES = 5, QUEUED = 4, AHEAD = 2;
constexpr int CONSUMER_WARPS = 8, WARP_ROWS = TILE_M / CONSUMER_WARPS;
constexpr int SCHEDULER_WARP = 8, LOADER_WARP = 9, FIRST_STORE_WARP = 10;
constexpr int FIRST_GATHER_WARP = 12, GATHER_THREADS = 128;

// The barriers of a ring of buffers.
template <int SLOTS>
struct Ring {
  u64 full[SLOTS], empty[SLOTS];

  __device__ void init(int writers, int readers) {
    if (threadIdx.x >= SLOTS) return;
    barrier_init(shared_address(&full[threadIdx.x]), writers);
    barrier_init(shared_address(&empty[threadIdx.x]), readers);
  }
};

// One role's place in a ring.
template <int SLOTS>
struct Cursor {
  Ring<SLOTS>& ring;
  u32 slot = 0, phase = 0;

  __device__ u32 full() const { return shared_address(&ring.full[slot]); }
  __device__ u32 empty() const { return shared_address(&ring.empty[slot]); }
  __device__ void wait_full() const { barrier_wait(full(), phase); }
  __device__ void wait_empty() const { barrier_wait(empty(), phase ^ 1); }
  __device__ void advance() {
    if (++slot == SLOTS) slot = 0, phase ^= 1;
  }
  __device__ void pop() { barrier_arrive(empty()), advance(); }
};

struct alignas(1024) Shared {
  u8 a[STAGES][TILE_M * TILE_K];
  u8 b[STAGES][TILE_N * TILE_K];
  u8 out[2][WARPGROUP_ROWS * 128];
  Tile tiles[AHEAD];
  u32 claimed;
  // The tokens to gather: those of a tile's rows, or for a weight gradient those of one run.
  alignas(16) int tokens[QUEUED][RUN];
  Ring<STAGES> stage_ring;
  Ring<1> out_rings[2];
  Ring<AHEAD> tile_ring;
  Ring<1> claim;
  Ring<QUEUED> run_ring;
};

// Where a byte lies among rows of 128, in what TMA and wgmma know as the 128-byte swizzle.
__device__ inline int swizzled(int row, int byte) { return row * 128 + (byte ^ row % 8 * 16); }

// Where a box starts so that only its first `count` rows are moved, and the next group's are safe.
// In a map of rows, axes 1 and 3 both step by one row, so a late start on the first clips the box.
// CLIP steps along axis 2 make up for that start, by wrapping around the address space.
__device__ inline int4 clipped(int column, int row, int count) {
  constexpr int CLIP = 1 << 30;
  return {column, CLIP - count, CLIP, row + count};
}

// After its first tiles, a pair of blocks takes each next two from a counter. So a pair that waits
// for its SMs behind a collective's kernel delays little. A tile's sum does not depend on its
// maker. The first block of the pair asks for both, and the two take turns in `phase`.
__device__ inline int claim(Shared& shared, const Problem& problem, u32 phase) {
  u32 asked = shared_address(shared.claim.empty), answered = shared_address(shared.claim.full);
  u32 pair = 0;
  if (threadIdx.x % 32 == 0 && blockIdx.x % 2 == 0) {
    pair = atomicAdd(problem.counters, 1);
    barrier_wait(asked, phase);
    send_word(shared_address(&shared.claimed), pair, answered, 1);
  } else if (threadIdx.x % 32 == 0) {
    barrier_arrive_expecting(answered, sizeof(pair));
    barrier_arrive_at(asked, 0);
    barrier_wait(answered, phase);
    pair = shared.claimed;
  }
  return gridDim.x + 2 * uniform(pair) + blockIdx.x % 2;
}

// The last pair to finish resets the counters.
__device__ inline void stop_claiming(const Problem& problem) {
  if (blockIdx.x % 2 || threadIdx.x % 32) return;
  __threadfence();
  u32 last = gridDim.x / 2 - 1;
  if (atomicInc(problem.counters + 1, last) == last) atomicExch(problem.counters, 0);
}

template <Mode MODE, bool GATHER>
__device__ void schedule(Shared& shared, const Problem& problem) {
  int lane = threadIdx.x % 32;
  Scheduler<MODE> scheduler{problem};
  Cursor<AHEAD> tiles{shared.tile_ring};
  Cursor<QUEUED> runs{shared.run_ring};
  Tile tile;
  do {
    tiles.wait_empty();  // first, or an early pair would hoard tiles
    tile =
        scheduler.find(scheduler.group < 0 ? blockIdx.x : claim(shared, problem, ~tiles.slot % 2));
    if (lane == 0) shared.tiles[tiles.slot] = tile;
    if (GATHER && !is_grad(MODE) && tile.depth > 0) {
#pragma unroll
      for (int row = lane; row < TILE_M + lane; row += 32) {  // rows past the end repeat the last
        u32 slot = __ldg(problem.sources + tile.row + min(row, max(tile.rows - 1, 0)));
        shared.tokens[tiles.slot][token_place(row)] = quotient(slot, problem.top_k);
      }
    }
    barrier_arrive(tiles.full());
    tiles.advance();

    const int* tokens = problem.sources + i64(first_panel(tile.group, tile.start)) * PANEL;
#pragma unroll 1
    for (int k = 0; GATHER && is_grad(MODE) && k < tile.depth; k += RUN, runs.advance()) {
      u32 bytes = ceil_div(min(tile.depth - k, RUN), PANEL) * PANEL * sizeof(int);
      runs.wait_empty();
      if (!elect()) continue;
      barrier_arrive_expecting(runs.full(), bytes);
      tma_copy(shared_address(shared.tokens[runs.slot]), tokens + k, bytes, runs.full());
    }
  } while (tile.depth >= 0);
  stop_claiming(problem);
}

// A pair of blocks that shares b loads half of it each, for both.
template <Mode MODE, bool GATHER>
__device__ void load(Shared& shared, const TensorMap& a, const TensorMap& b) {
  constexpr int HALF = TILE_N / 2;
  Cursor<STAGES> stages{shared.stage_ring};
  for (Cursor<AHEAD> tiles{shared.tile_ring};; tiles.pop()) {
    tiles.wait_full();
    Tile tile = shared.tiles[tiles.slot];
    if (tile.depth < 0) return;
    int panel = first_panel(tile.group, tile.start);
#pragma unroll 1
    for (int k = 0; k < tile.depth; k += TILE_K, ++panel, stages.advance()) {
      // Both blocks' consumers release a stage, because either loader may write to both.
      stages.wait_empty();
      if (!elect()) continue;
      barrier_arrive_expecting(stages.full(), (GATHER ? TILE_N : TILE_M + TILE_N) * TILE_K);
      auto b_at = [&](int half) {
        int column = tile.column + half * HALF;
        return is_grad(MODE) ? int4{0, column, panel, 0} : int4{k, column, tile.group, 0};
      };
      u32 to = shared_address(shared.b[stages.slot]), half = blockIdx.x % 2;
      if (tile.shares_b) {
        tma_load_for_pair(to + half * HALF * TILE_K, b, b_at(half), stages.full());
      } else {
        tma_load(to, b, b_at(0), stages.full());
        tma_load(to + HALF * TILE_K, b, b_at(1), stages.full());
      }
      int4 a_at = is_grad(MODE) ? clipped(tile.row, tile.start + k, min(tile.depth - k, TILE_K))
                                : clipped(k, tile.row, tile.rows);
      if (!GATHER) tma_load(shared_address(shared.a[stages.slot]), a, a_at, stages.full());
    }
  }
}

// Whether a lies within one aligned 4 GiB, so that its addresses differ only in their low halves.
__device__ inline bool is_near(const Problem& problem) {
  return u32(u64(problem.a.values)) + problem.a_rows * problem.a.value_stride <= 1ll << 32;
}

// If a `is_near`, this needs no product of 64 bits: see `quotient`.
template <bool NEAR>
__device__ inline const u8* row_address(const u8* base, u32 row, u32 stride) {
  if (!NEAR) return base + multiply_wide(row, stride);
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0;\n"
      "mad.lo.u32 low, %1, %2, low; mov.b64 %0, {low, high}; }"
      : "+l"(base)
      : "r"(row), "r"(stride));
  return base;
}

// TMA cannot gather. So eight lanes copy each row of a stage, and a thread takes every 16th row.
template <Mode MODE, bool NEAR>
__device__ void gather(Shared& shared, const Problem& problem) {
  int thread = threadIdx.x % GATHER_THREADS, row = thread / 8, byte = thread % 8 * 16;
  u32 stride = problem.a.value_stride, width = is_grad(MODE) ? problem.m : problem.k;
  Cursor<STAGES> stages{shared.stage_ring};
  Cursor<QUEUED> runs{shared.run_ring};

  const u8* sources[8];
  auto aim = [&](const int* tokens, u32 column) {
    const u8* base = problem.a.values + column;
    asm("" : "+l"(base));  // or its terms are added to each address
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      uint4 four = load_shared(shared_address(tokens + token_place(row + i * 16)));
#pragma unroll
      for (int j = 0; j < 4; ++j) sources[i + j] = row_address<NEAR>(base, (&four.x)[j], stride);
    }
  };
  auto copy = [&](int offset, int rows, bool valid) {
    stages.wait_empty();
    u32 to = shared_address(shared.a[stages.slot]) + swizzled(row, byte);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      copy_async(to + i * 16 * 128, sources[i] + offset, valid && i * 16 < rows);
    barrier_arrive_after_copies(stages.full());
    stages.advance();
  };

  for (Cursor<AHEAD> tiles{shared.tile_ring};; tiles.pop()) {
    tiles.wait_full();
    int depth = uniform(shared.tiles[tiles.slot].depth);
    int rows = uniform(shared.tiles[tiles.slot].rows);
    u32 column = shared.tiles[tiles.slot].row + byte;
    if (depth < 0) return;
#pragma unroll 1
    for (int run = 0; run < depth; run += RUN) {
      if (is_grad(MODE)) runs.wait_full();
      else aim(shared.tokens[tiles.slot], run + byte);
#pragma unroll
      for (int k = 0; k < RUN; k += TILE_K) {
        if (run + k >= depth) break;
        if (is_grad(MODE))
          aim(shared.tokens[runs.slot] + k, column), copy(0, PANEL, column < width);
        else copy(k, rows, run + k + byte < width);
      }
      if (is_grad(MODE)) runs.pop();
    }
  }
}
