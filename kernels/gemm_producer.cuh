// The grouped GEMM's ring of stages in shared memory, and the role that fills it.
#pragma once
#include "gemm_tiles.cuh"
#include "ptx.cuh"

constexpr int STAGES = 5, CONSUMER_WARPS = 8, PRODUCER_WARPS = 4;
constexpr int WARP_ROWS = TILE_M / CONSUMER_WARPS;

struct alignas(1024) Shared {
  u8 a[STAGES][TILE_M * TILE_K];
  u8 b[STAGES][TILE_N * TILE_K];
  u8 out[CONSUMER_WARPS][WARP_ROWS * 128];
  Tile tile;  // this and its rows' tokens are ready with the tile's first stage
  int tokens[TILE_M];
  u64 full[STAGES], gathered[STAGES], empty[STAGES], tile_read;
};

struct Ring {
  u32 stage = 0, phase = 0;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// Where a byte lies among rows of 128, in what TMA and wgmma know as the 128-byte swizzle.
__device__ inline int swizzled(int row, int byte) { return row * 128 + (byte ^ row % 8 * 16); }

// TMA cannot gather. So each producer warp copies 32 rows of a tile, eight lanes to a row.
// While the tensor cores run, any trip to shared memory is slow, a shuffle included. So the
// addresses are worked out once a tile, and the eight copies of a step go out back to back.
struct Gather {
  const u8* sources[8];
  int lane = threadIdx.x % 32, byte = lane % 8 * 16, real = 0;

  // Lane i gives the token of the warp's row i, or -1 past the group's end.
  __device__ void aim(const Problem& problem, int token) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      int source = __shfl_sync(ALL_LANES, token, i * 4 + lane / 8);
      sources[i] = problem.a.values + (byte - TILE_K) + u64(u32(source)) * u32(problem.k);
      real += source >= 0;
    }
  }

  __device__ void copy_step(const Problem& problem, u32 rows, int k) {
    u32 to[2] = {rows + swizzled(lane / 8, byte), rows + swizzled(lane / 8 + 4, byte)};
    int count = k + byte < int(problem.k) ? real : 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Adds 128, as `parts` is 1. After a plain add, ptxas splits the address over unpaired
      // registers, and each copy then waits for the one before to give up a shared pair.
      asm("mad.wide.u32 %0, %1, 128, %0;" : "+l"(sources[i]) : "r"(u32(problem.parts)));
      copy_async(to[i % 2] + i / 2 * 8 * TILE_K, sources[i], i < count);
    }
  }
};

// Starts the TMA loads of one step. A pair that shares b loads half of it each, for both.
template <Mode MODE>
__device__ void load_step(Shared& shared, u32 stage, const TensorMap& a, const TensorMap& b,
                          const Tile& tile, int step) {
  constexpr int HALF = TILE_N / 2;
  u32 full = shared_address(&shared.full[stage]);
  int k = step * TILE_K, panel = first_panel(tile.group, tile.start) + step;
  int3 a_at = MODE == WEIGHT_GRAD ? int3{0, tile.row, panel} : int3{k, tile.row, 0};
  if (MODE != GATHER) tma_load(shared_address(shared.a[stage]), a, a_at, full);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int column = tile.column + half * HALF;
    int3 at = MODE == WEIGHT_GRAD ? int3{0, column, panel} : int3{k, column, tile.group};
    u32 to = shared_address(shared.b[stage] + half * HALF * TILE_K);
    if (!tile.shares_b) tma_load(to, b, at, full);
    else if (half == blockIdx.x % 2) tma_load_for_pair(to, b, at, full);
  }
}

// One thread's work, or for GATHER a whole warpgroup's. A tile with no steps still takes a stage.
template <Mode MODE>
__device__ void produce(Shared& shared, const TensorMap& a, const TensorMap& b,
                        const Problem& problem) {
  constexpr int TMA_BYTES = (MODE == GATHER ? TILE_N : TILE_M + TILE_N) * TILE_K;
  int thread = threadIdx.x - CONSUMER_WARPS * 32, lane = thread % 32;
  Scheduler<MODE> scheduler{problem};
  Ring ring;

  Tile tile;
  u32 tile_phase = 0;
  do {
    tile = scheduler.next();
    int token = -1;
    if (MODE == GATHER && tile.steps > 0 && thread < tile.rows)
      token = __ldg(problem.slot_of + tile.row + thread) / u32(problem.top_k);
    Gather gather;
    if (MODE == GATHER) gather.aim(problem, token);
    barrier_wait(shared_address(&shared.tile_read), tile_phase ^= 1);

#pragma unroll 1
    for (int step = 0; step < max(tile.steps, 1); ++step, ring.advance()) {
      // Both blocks' consumers release a stage, because either producer may write to both.
      barrier_wait(shared_address(&shared.empty[ring.stage]), ring.phase ^ 1);
      u32 full = shared_address(&shared.full[ring.stage]);
      if (MODE == GATHER) {
        if (step == 0) shared.tokens[thread] = token;
        __syncwarp();
        if (lane == 0 && thread) barrier_arrive(full);
      }
      if (thread == 0) {
        if (step == 0) shared.tile = tile;
        barrier_arrive_expecting(full, tile.steps > 0 ? TMA_BYTES : 0);
        if (tile.steps > 0) load_step<MODE>(shared, ring.stage, a, b, tile, step);
      }
      if (MODE == GATHER) {
        u32 rows = shared_address(shared.a[ring.stage] + (thread - lane) * TILE_K);
        gather.copy_step(problem, rows, step * TILE_K);
        barrier_arrive_after_copies(shared_address(&shared.gathered[ring.stage]));
      }
    }
  } while (tile.steps >= 0);
}
