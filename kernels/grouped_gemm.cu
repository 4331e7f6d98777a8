// A persistent grouped GEMM on Hopper's FP8 tensor cores; gemm_tiles.cuh has the problems.
//
// Producers feed a ring of stages, and two consumer warpgroups take 64 rows each.
// Hopper's FP8 accumulator keeps only about 14 bits, so after each run of 512 values the consumers
// add it to an fp32 sum. The scales are tied over the same run, and ride on that addition for free.
// The sum also frees the accumulator: a tile is written out while the next one is multiplied.
#include "gemm_multiplier.cuh"
#include "gemm_writer.cuh"

constexpr int STEPS_PER_RUN = RUN / TILE_K;

// One thread's scales for a run: those of its two rows of a, and of each 32 columns of b.
// In a weight gradient, b's hold a's too.
template <Mode MODE, int WIDTH>
struct Scales {
  static constexpr int BLOCKS = WIDTH / BLOCK;
  const Problem& problem;
  const u8* row_sources[2];
  u32 column_at, row_bytes[2], column_byte;
  float rows[2] = {1, 1}, columns[BLOCKS];

  // Of each eight lanes, the i-th fetches the scale of b's i-th 32 columns.
  __device__ void aim(const Tile& tile, const u32 (&own_rows)[2]) {
    u32 across = u32(problem.n) / BLOCK, b_stride = problem.b.scale_stride;
    u32 block = min(u32(tile.column) / BLOCK + min(threadIdx.x % 8, BLOCKS - 1), across - 1);
    column_at = is_grad(MODE) ? first_run(tile.group, tile.start) * b_stride + block
                              : (tile.group * across + block) * b_stride;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      row_sources[i] = problem.a.scales + multiply_wide(own_rows[i], problem.a.scale_stride);
  }

  __device__ void fetch(bool with_rows) {
    column_byte = __ldg(problem.b.scales + column_at);
    column_at += is_grad(MODE) ? u32(problem.b.scale_stride) : RUN / BLOCK;
#pragma unroll
    for (int i = 0; with_rows && i < 2; ++i)
      row_bytes[i] = __ldg(row_sources[i]), row_sources[i] += RUN / BLOCK;
  }

  // ptxas moves no shuffle, so this one keeps it from waiting for the loads between two wgmma.
  // A reduction's result is uniform, and work on uniform registers does not stall the tensor cores.
  __device__ void unpack(bool with_rows) {
    u32 byte = __shfl_sync(ALL_LANES, column_byte, threadIdx.x), words[2];
    u32 in_place = __funnelshift_l(0, byte, threadIdx.x * 8);  // byte << lane % 4 * 8
#pragma unroll
    for (int i = 0; i * 4 < BLOCKS; ++i)
      words[i] = __reduce_or_sync(ALL_LANES, threadIdx.x / 4 % 2 == i ? in_place : 0);
#pragma unroll
    for (int i = 0; i < BLOCKS; ++i) columns[i] = scale_to_float(words[i / 4] >> i % 4 * 8 & 255);
#pragma unroll
    for (int i = 0; with_rows && i < 2; ++i) rows[i] = scale_to_float(row_bytes[i]);
  }

  // For element i of the accumulator.
  __device__ float factor(int i) const { return rows[i % 4 / 2] * columns[i / 16]; }
};

template <Mode MODE, bool GATHER, class Out>
struct Consumer {
  static constexpr int CHUNKS = TILE_N / CHUNK<Out>;
  Shared& shared;
  const Problem& problem;
  int warp;
  Multiplier<MODE> multiplier{shared, warp};
  Writer<MODE, Out> writer{shared, problem, warp};
  Cursor<AHEAD> tiles{shared.tile_ring};
  float sum[TILE_N / 2] = {};

  // The step of a tile's first run after which a chunk of the tile before is written.
  static __device__ constexpr int step_of(int chunk) {
    return (chunk * (STEPS_PER_RUN - 1) + (CHUNKS - 1) / 2) / (CHUNKS - 1);
  }

  template <int WIDTH>
  __device__ void aim(Scales<MODE, WIDTH>& scales, const Tile& tile) {
    u32 own_rows[2];  // of a
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int row = warp * WARP_ROWS + i * 8 + threadIdx.x % 32 / 4;
      own_rows[i] = GATHER && !is_grad(MODE) ? shared.tokens[tiles.slot][token_place(row)]
                                             : tile.row + min(row, tile.rows - 1);
    }
    tiles.pop();
    scales.aim(tile, own_rows);
  }

  template <bool IS_FIRST, int WIDTH>
  __device__ void multiply_run(Scales<MODE, WIDTH>& scales, const Tile& tile, int depth) {
    constexpr bool WITH_ROWS = !is_grad(MODE) && (IS_FIRST || !GATHER);  // a token has one scale
    float partial[WIDTH / 2];
#pragma unroll
    for (int step = 0; step < STEPS_PER_RUN; ++step) {
      // By now the scales have arrived, and the tensor cores have work queued.
      if (step == STEPS_PER_RUN - 1) scales.unpack(WITH_ROWS);
      if (step == 0 || step * TILE_K < depth) {
        // A weight gradient looks a step ahead, to hide the time that loading a takes.
        if (!is_grad(MODE) || (IS_FIRST && step == 0)) multiplier.acquire();
        multiplier.template step<WIDTH>(partial, step);
        if (is_grad(MODE) && (step + 1) * TILE_K < depth) multiplier.acquire();
      }
      if (IS_FIRST && step == 0) aim(scales, tile);
      if (step == 0) scales.fetch(WITH_ROWS);
#pragma unroll
      for (int chunk = 0; IS_FIRST && chunk < CHUNKS; ++chunk)  // `sum` still holds the tile before
        if (step_of(chunk) == step) writer.write(sum, chunk);
    }
    multiplier.finish_run(partial);
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i)
      sum[i] = fmaf(partial[i], scales.factor(i), IS_FIRST ? 0 : sum[i]);
  }

  template <int WIDTH>
  __device__ void multiply(const Tile& tile) {
    Scales<MODE, WIDTH> scales{problem};
    multiply_run<true>(scales, tile, tile.depth);
#pragma unroll 1
    for (int depth = tile.depth - RUN; depth > 0; depth -= RUN)
      multiply_run<false>(scales, tile, depth);
  }

  // The last tile across may be narrow, and then takes narrower products.
  __device__ void run() {
    while (true) {
      tiles.wait_full();
      Tile tile = shared.tiles[tiles.slot];
      int width = int(problem.n) - tile.column;
      if (tile.depth <= 0 || tile.rows <= warp / 4 * WARPGROUP_ROWS) {  // nothing to multiply
        tiles.pop();
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) writer.write(sum, chunk);
        if (tile.depth < 0) return;
#pragma unroll
        for (int i = 0; i < TILE_N / 2; ++i) sum[i] = 0;
        multiplier.skip(tile.depth);
      } else if (width > 128) {
        multiply<TILE_N>(tile);
      } else if (width > 64) {
        multiply<128>(tile);
      } else {
        multiply<64>(tile);
      }
      writer.accept(tile);
    }
  }
};

template <Mode MODE, bool GATHER, class Out>
__global__ void __cluster_dims__(2)
    __launch_bounds__(FIRST_GATHER_WARP * 32 + GATHER * GATHER_THREADS, 1)
        grouped_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                     const __grid_constant__ Outputs outputs,
                     const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) u8 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  static_assert(sizeof(shared) <= 227 * 1024);
  constexpr int GATHERERS = GATHER ? GATHER_THREADS : 0;
  shared.stage_ring.init(1 + GATHERERS, CONSUMER_WARPS * 32 + CONSUMER_WARPS);
  shared.tile_ring.init(32, (CONSUMER_WARPS + 3) * 32 + GATHERERS);  // a loader, two to store
  for (auto& ring : shared.out_rings) ring.init(CONSUMER_WARPS / 2 * 32, 1);
  shared.claim.init(1, 1);
  shared.run_ring.init(1, GATHER_THREADS);
  fence_for_tma();
  cluster_sync();

  // The roles share out 512 registers a lane, or 504 without gatherers.
  // Each role ends by waiting for the other block, which may still signal this one's barriers.
  int warp = uniform(threadIdx.x / 32);
  if (warp < CONSUMER_WARPS) {
    grow_registers<GATHER && !is_grad(MODE) ? 224 : 232>();
    Consumer<MODE, GATHER, Out>{shared, problem, warp}.run();
    cluster_sync();
  } else if (GATHER && warp >= FIRST_GATHER_WARP) {
    shrink_registers<is_grad(MODE) ? 24 : 40>();
    is_near(problem) ? gather<MODE, true>(shared, problem) : gather<MODE, false>(shared, problem);
    cluster_sync();
  } else {
    shrink_registers<GATHER ? 24 : 40>();
    if (warp == SCHEDULER_WARP) schedule<MODE, GATHER>(shared, problem);
    else if (warp == LOADER_WARP) load<MODE, GATHER>(shared, a, b);
    else store<MODE, Out>(shared, outputs, problem, warp - FIRST_STORE_WARP);
    __syncwarp();
    cluster_sync();
  }
}
