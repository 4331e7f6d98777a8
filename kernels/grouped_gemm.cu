// A persistent grouped GEMM on Hopper's FP8 tensor cores; gemm_tiles.cuh has the three problems.
//
// One producer thread feeds a ring of stages by TMA. Two consumer warpgroups take 64 rows each.
// Hopper's FP8 accumulator keeps only about 14 bits, so after each run of 512 values the consumers
// add it to an fp32 sum. The scales are tied over the same run, and ride on that addition for free.
// The sum also frees the accumulator: a tile is written out while the next one is multiplied.
#include "gemm_tiles.cuh"
#include "ptx.cuh"

#ifndef STAGES_
#define STAGES_ 5
#define BUFFERS_ 1
#define DEFER 1
#define STAGGER 500
#endif

constexpr int STAGES = STAGES_, BUFFERS = BUFFERS_;
constexpr int CONSUMER_WARPS = 8, WARP_ROWS = TILE_M / CONSUMER_WARPS;
constexpr int STEPS_PER_RUN = RUN / TILE_K;

template <int TILE_N>
struct alignas(1024) Shared {
  u8 a[STAGES][TILE_M * TILE_K];
  u8 b[STAGES][TILE_N * TILE_K];
  u8 out[CONSUMER_WARPS][BUFFERS][WARP_ROWS * 128];
  Tile tiles[STAGES];  // a tile's description rides in its first stage
  u64 full[STAGES], empty[STAGES];
};

struct Ring {
  u32 stage = 0, phase = 0;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

template <Mode MODE, int TILE_N>
__device__ void produce(Shared<TILE_N>& shared, const TensorMap& a, const TensorMap& b,
                        const Problem& problem) {
  constexpr int HALF = TILE_N / 2;
  Scheduler<MODE, TILE_N> scheduler{problem};
  Ring ring;
  Tile tile;
  do {
    tile = scheduler.next();
#pragma unroll 1
    for (int step = 0; step < max(tile.steps, 1); ++step, ring.advance()) {
      // Both blocks' consumers release a stage, because either producer may write to both.
      barrier_wait(shared_address(&shared.empty[ring.stage]), ring.phase ^ 1);
      if (step == 0) shared.tiles[ring.stage] = tile;
      u32 full = shared_address(&shared.full[ring.stage]);
      barrier_arrive_expecting(full, tile.steps > 0 ? (TILE_M + TILE_N) * TILE_K : 0);
      if (tile.steps <= 0) continue;

      int k = step * TILE_K, panel = scheduler.panel + step;
      int3 a_at = MODE == WEIGHT_GRAD ? int3{0, tile.row, panel} : int3{k, tile.row, 0};
      tma_load(shared_address(shared.a[ring.stage]), a, a_at, full);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        int column = tile.column + half * HALF;
        int3 b_at = MODE == FORWARD ? int3{k, column, tile.group} : int3{0, column, panel};
        u32 to = shared_address(shared.b[ring.stage] + half * HALF * TILE_K);
        if (!scheduler.shares_b) tma_load(to, b, b_at, full);
        else if (half == blockIdx.x % 2) tma_load_for_pair(to, b, b_at, full);
      }
    }
  } while (tile.steps >= 0);
}

// Writes one warp's 16 rows of a finished tile, 128 bytes of each row at a time.
template <class Out, int TILE_N>
struct Writer {
  static constexpr int COLUMNS = 128 / sizeof(Out), CHUNKS = TILE_N / COLUMNS;
  const TensorMap* map;
  int row, column, rows = 0;
  u32 buffers, buffer = 0;

  __device__ void write(const float (&sum)[TILE_N / 2], int chunk, const Problem& problem) {
    int lane = threadIdx.x % 32;
    const float* x = sum + chunk * COLUMNS / 2;
    if (rows > 0 && column + chunk * COLUMNS < problem.n) {
      u32 to = buffers + buffer * WARP_ROWS * 128;
      buffer = (buffer + 1) % BUFFERS;
      if (lane == 0) tma_store_wait<BUFFERS - 1>();
      __syncwarp();
      auto swizzled = [&](int row, int byte) { return to + row * 128 + (byte ^ row % 8 * 16); };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (sizeof(Out) == 2) {
          const float* y = x + 8 * i;
          store_matrices(swizzled(lane % 16, i * 32 + lane / 16 * 16), pack_bf16(y[0], y[1]),
                         pack_bf16(y[2], y[3]), pack_bf16(y[4], y[5]), pack_bf16(y[6], y[7]));
        } else {
          store_pair(swizzled(lane / 4, i * 32 + lane % 4 * 8), x[4 * i], x[4 * i + 1]);
          store_pair(swizzled(lane / 4 + 8, i * 32 + lane % 4 * 8), x[4 * i + 2], x[4 * i + 3]);
        }
      }
      fence_for_tma();
      __syncwarp();
      // The map's last two axes both step by one row, and the first of them is 16 long. Starting
      // late on that one clips the box at the group's end, so the next group's rows are safe.
      int3 at = {column + chunk * COLUMNS, WARP_ROWS - rows, row + rows};
      if (lane == 0) tma_store(*map, at, to, sizeof(Out) == 4 && problem.accumulate);
    }
  }
};

template <Mode MODE, class Out, int TILE_N>
__device__ void consume(Shared<TILE_N>& shared, const TensorMap& out, const TensorMap& second_out,
                        const Problem& problem) {
  constexpr int CHUNKS = Writer<Out, TILE_N>::CHUNKS, BLOCKS = TILE_N / BLOCK;
  // The shuffle tells the compiler that the whole warp agrees.
  int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  float partial[TILE_N / 2], sum[TILE_N / 2] = {};
  Writer<Out, TILE_N> writer{.buffers = shared_address(shared.out[warp])};
  Ring ring;
  auto acquire = [&] { barrier_wait(shared_address(&shared.full[ring.stage]), ring.phase); };
  auto release = [&](u32 stage) {
    if (lane < 2) barrier_arrive_at(shared_address(&shared.empty[stage]), lane);
  };
  if (STAGGER && warp >= 4) { acquire(); for (auto t = clock(); int(clock() - t) < STAGGER;); }

  while (true) {
    acquire();
    Tile tile = shared.tiles[ring.stage];
    int steps = __shfl_sync(ALL_LANES, tile.steps, 0);
    bool idle = steps <= 0 || __shfl_sync(ALL_LANES, tile.rows, 0) <= warp / 4 * 64;
    if (idle) {
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) if (DEFER) writer.write(sum, chunk, problem);
      if (steps < 0) break;
#pragma unroll
      for (int i = 0; i < TILE_N / 2; ++i) sum[i] = 0;
#pragma unroll 1
      for (int step = 0; step < max(steps, 1); ++step, ring.advance()) {
        acquire();
        __syncwarp();
        release(ring.stage);
      }
    } else {
      // A thread holds two rows, eight apart. Lane i fetches the scale of b's i-th 32 columns.
      int row = warp * WARP_ROWS + lane / 4, blocks_across = problem.n / BLOCK;
      int upper = tile.row + min(row, tile.rows - 1), lower = tile.row + min(row + 8, tile.rows - 1);
      int block = min(tile.column / BLOCK + min(lane, BLOCKS - 1), blocks_across - 1);
      const u8* a_scale = problem.a_scales + (MODE == WEIGHT_GRAD
          ? tile.run * problem.a_scale_stride + upper / BLOCK : upper * problem.a_scale_stride);
      int to_lower = (lower - upper) * int(problem.a_scale_stride);
      const u8* b_scale = problem.b_scales + (MODE == FORWARD
          ? (i64(tile.group) * blocks_across + block) * (problem.k / BLOCK) : i64(tile.run) * blocks_across + block);

      auto multiply_run = [&](int steps_left, bool is_first) {
        u32 upper_scale = __ldg(a_scale), column_scale = __ldg(b_scale);
        u32 lower_scale = MODE == WEIGHT_GRAD ? upper_scale : __ldg(a_scale + to_lower);
        a_scale += MODE == WEIGHT_GRAD ? problem.a_scale_stride : RUN / BLOCK;
        b_scale += MODE == FORWARD ? RUN / BLOCK : blocks_across;

        u32 held;
        float upper_factor, lower_factor, column_factors[BLOCKS];
#pragma unroll
        for (int step = 0; step < STEPS_PER_RUN; ++step) {
          if (step == STEPS_PER_RUN - 1) {  // the scales have arrived, and the tensor cores are busy
            upper_factor = scale_to_float(upper_scale), lower_factor = scale_to_float(lower_scale);
#pragma unroll
            for (int i = 0; i < BLOCKS; ++i)
              column_factors[i] = __shfl_sync(ALL_LANES, scale_to_float(column_scale), i);
          }
          if (step == 0 || step < steps_left) {
            acquire();
            u64 a = wgmma_descriptor(shared_address(shared.a[ring.stage] + warp / 4 * 64 * TILE_K));
            u64 b = wgmma_descriptor(shared_address(shared.b[ring.stage]));
            wgmma_begin();
#pragma unroll
            for (int k = 0; k < TILE_K / 32; ++k) wgmma(partial, a + 2 * k, b + 2 * k, step || k);
            wgmma_commit();
            if (step) wgmma_wait<1>(), release(held);
            held = ring.stage;
            ring.advance();
          }
          if (DEFER && is_first) {
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk)
              if (1 + chunk * (STEPS_PER_RUN - 1) / CHUNKS == step) writer.write(sum, chunk, problem);
          }
        }

        wgmma_wait<0>();
        pin(partial);
        release(held);
#pragma unroll
        for (int i = 0; i < TILE_N / 2; ++i) {
          float factor = (i % 4 < 2 ? upper_factor : lower_factor) * column_factors[i / 16];
          sum[i] = fmaf(partial[i], factor, is_first ? 0 : sum[i]);
        }
      };
      multiply_run(steps, true);
#pragma unroll 1
      while ((steps -= STEPS_PER_RUN) > 0) multiply_run(steps, false);
    }

    writer.map = &out, writer.row = tile.row + warp * WARP_ROWS, writer.column = tile.column;
    writer.rows = min(tile.rows - warp * WARP_ROWS, WARP_ROWS);
    if (MODE == WEIGHT_GRAD) {
      if (problem.parts == 2) {
        if (writer.row / BLOCK % 2) writer.map = &second_out;
        writer.row = writer.row / (2 * BLOCK) * BLOCK + writer.row % BLOCK;
      }
      writer.row += tile.group * int(problem.rows_per_group);
    }
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) if (!DEFER) writer.write(sum, chunk, problem);
  }
  if (lane == 0) tma_store_wait<0>();
}

template <Mode MODE, class Out, int TILE_N>
__global__ void __cluster_dims__(2) __launch_bounds__(384, 1)
grouped_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
             const __grid_constant__ TensorMap out, const __grid_constant__ TensorMap second_out,
             const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) u8 memory[];
  auto& shared = *reinterpret_cast<Shared<TILE_N>*>(memory);
  static_assert(sizeof(shared) <= 227 * 1024);
  if (threadIdx.x < STAGES) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), 1);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), 2 * CONSUMER_WARPS);
    fence_for_tma();
  }
  cluster_sync();

  // Each role ends by waiting for the other block, which may still signal this one's barriers.
  if (threadIdx.x < CONSUMER_WARPS * 32) {
    grow_registers<232>();
    consume<MODE, Out>(shared, out, second_out, problem);
    cluster_sync();
  } else {
    shrink_registers<40>();
    if (threadIdx.x == CONSUMER_WARPS * 32) produce<MODE>(shared, a, b, problem);
    __syncwarp();
    cluster_sync();
  }
}
