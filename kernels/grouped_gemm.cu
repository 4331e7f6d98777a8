// A persistent grouped GEMM on Hopper's FP8 tensor cores; gemm_tiles.cuh has the three problems.
//
// A producer feeds a ring of stages by TMA, and two consumer warpgroups take 64 rows each.
// Hopper's FP8 accumulator keeps only about 14 bits, so after each run of 512 values the consumers
// add it to an fp32 sum. The scales are tied over the same run, and ride on that addition for free.
// The sum also frees the accumulator: a tile is written out while the next one is multiplied.
#include "gemm_tiles.cuh"
#include "ptx.cuh"

constexpr int STAGES = 5, STAGGER_CYCLES = 600;
constexpr int CONSUMER_WARPS = 8, PRODUCER_WARPS = 4, WARP_ROWS = TILE_M / CONSUMER_WARPS;
constexpr int STEPS_PER_RUN = RUN / TILE_K;

struct alignas(1024) Shared {
  u8 a[STAGES][TILE_M * TILE_K];
  u8 b[STAGES][TILE_N * TILE_K];
  u8 out[CONSUMER_WARPS][WARP_ROWS * 128];
  Tile tiles[STAGES];  // a tile's description rides in its first stage
  int tokens[STAGES][TILE_M];
  u64 full[STAGES], empty[STAGES];
};

// Where a byte lies among rows of 128, in the pattern that TMA and wgmma know as the 128-byte swizzle.
__device__ inline int swizzled(int row, int byte) { return row * 128 + (byte ^ row % 8 * 16); }

struct Ring {
  u32 stage = 0, phase = 0;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// One thread's work. TMA cannot gather, so for TOKENS each of four warps also copies 32 rows of a.
template <Mode MODE>
__device__ void produce(Shared& shared, const TensorMap& a, const TensorMap& b, const Problem& problem) {
  constexpr int HALF = TILE_N / 2, BYTES = (MODE == TOKENS ? TILE_N : TILE_M + TILE_N) * TILE_K;
  int thread = threadIdx.x - CONSUMER_WARPS * 32, lane = thread % 32;
  Scheduler<MODE> scheduler{problem};
  Ring ring;
  while (true) {
    Tile tile = scheduler.next();
    bool gathers = MODE == TOKENS && tile.steps > 0 && thread < tile.rows;
    int token = gathers ? int(__ldg(problem.slot_of + tile.row + thread) / u32(problem.top_k)) : -1;
#pragma unroll 1
    for (int step = 0; step < max(tile.steps, 1); ++step, ring.advance()) {
      // Both blocks' consumers release a stage, because either producer may write to both.
      barrier_wait(shared_address(&shared.empty[ring.stage]), ring.phase ^ 1);
      u32 full = shared_address(&shared.full[ring.stage]), to_a = shared_address(shared.a[ring.stage]);
      int k = step * TILE_K, panel = first_panel(tile.group, tile.start) + step;
      if (MODE == TOKENS) {
        if (step == 0) shared.tokens[ring.stage][thread] = token;
        __syncwarp();
        if (lane == 0 && thread) barrier_arrive(full);
      }
      if (thread == 0) {
        if (step == 0) shared.tiles[ring.stage] = tile;
        barrier_arrive_expecting(full, tile.steps > 0 ? BYTES : 0);
      }
      if (thread == 0 && tile.steps > 0) {
        if (MODE != TOKENS) tma_load(to_a, a, MODE == ROWS ? int3{k, tile.row, 0} : int3{0, tile.row, panel}, full);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          int column = tile.column + half * HALF;
          int3 at = MODE == WEIGHT_GRAD ? int3{0, column, panel} : int3{k, column, tile.group};
          u32 to = shared_address(shared.b[ring.stage] + half * HALF * TILE_K);
          if (!tile.shares_b) tma_load(to, b, at, full);
          else if (half == blockIdx.x % 2) tma_load_for_pair(to, b, at, full);
        }
      }
      if (MODE == TOKENS) {
        int byte = lane % 8 * 16;
#pragma unroll 4
        for (int i = 0; i < 8; ++i) {
          int row = i * 4 + lane / 8, source = __shfl_sync(ALL_LANES, token, row);
          copy_async(to_a + (thread - lane) * TILE_K + swizzled(row, byte),
                     problem.a.values + k + byte + i64(source) * int(problem.k), source >= 0 && k + byte < int(problem.k));
        }
        barrier_arrive_after_copies(full);
      }
      if (tile.steps < 0) return;
    }
  }
}

// Writes one warp's 16 rows of a finished tile, 128 bytes of each row at a time.
template <class Out>
struct Writer {
  static constexpr int COLUMNS = 128 / sizeof(Out), CHUNKS = TILE_N / COLUMNS;
  const TensorMap* map;
  int row, column, rows = 0;
  u32 buffer;

  __device__ void write(const float (&sum)[TILE_N / 2], int chunk, const Problem& problem) {
    int lane = threadIdx.x % 32;
    const float* x = sum + chunk * COLUMNS / 2;
    if (rows > 0 && column + chunk * COLUMNS < problem.n) {
      if (lane == 0) tma_store_wait();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (sizeof(Out) == 2) {
          const float* y = x + 8 * i;
          store_matrices(buffer + swizzled(lane % 16, i * 32 + lane / 16 * 16), pack_bf16(y[0], y[1]),
                         pack_bf16(y[2], y[3]), pack_bf16(y[4], y[5]), pack_bf16(y[6], y[7]));
        } else {
          store_pair(buffer + swizzled(lane / 4, i * 32 + lane % 4 * 8), x[4 * i], x[4 * i + 1]);
          store_pair(buffer + swizzled(lane / 4 + 8, i * 32 + lane % 4 * 8), x[4 * i + 2], x[4 * i + 3]);
        }
      }
      fence_for_tma();
      __syncwarp();
      // The map's last two axes both step by one row, and the first of them is 16 long. Starting
      // late on that one clips the box at the group's end, so the next group's rows are safe.
      int3 at = {column + chunk * COLUMNS, WARP_ROWS - rows, row + rows};
      if (lane == 0) tma_store(*map, at, buffer, sizeof(Out) == 4 && problem.accumulate);
    }
  }
};

template <Mode MODE, class Out>
__device__ void consume(Shared& shared, const TensorMap& out, const TensorMap& second_out,
                        const Problem& problem) {
  constexpr int CHUNKS = Writer<Out>::CHUNKS, BLOCKS = TILE_N / BLOCK;
  // The shuffle tells the compiler that the whole warp agrees.
  int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  float partial[TILE_N / 2], sum[TILE_N / 2] = {};
  Writer<Out> writer{.buffer = shared_address(shared.out[warp])};
  Ring ring;
  auto acquire = [&] { barrier_wait(shared_address(&shared.full[ring.stage]), ring.phase); };
  auto release = [&](u32 stage) {
    if (lane < 2) barrier_arrive_at(shared_address(&shared.empty[stage]), lane);
  };
  // A late start for one warpgroup lasts, and then each multiplies while the other adds up.
  acquire();
  for (u32 began = clock(); warp >= 4 && u32(clock()) - began < STAGGER_CYCLES;) {}

  while (true) {
    acquire();
    Tile tile = shared.tiles[ring.stage];
    int steps = __shfl_sync(ALL_LANES, tile.steps, 0);
    bool idle = steps <= 0 || __shfl_sync(ALL_LANES, tile.rows, 0) <= warp / 4 * 64;
    if (idle) {
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) writer.write(sum, chunk, problem);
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
      auto row_of_a = [&](int row) {
        row = min(row + warp * WARP_ROWS, tile.rows - 1);
        return MODE == TOKENS ? shared.tokens[ring.stage][row] : tile.row + row;
      };
      int upper = row_of_a(lane / 4), lower = row_of_a(lane / 4 + 8), blocks_across = problem.n / BLOCK;
      int block = min(tile.column / BLOCK + min(lane, BLOCKS - 1), blocks_across - 1);
      i64 run = first_run(tile.group, tile.start), a_stride = problem.a.scale_stride, b_stride = problem.b.scale_stride;
      const u8* upper_scale = problem.a.scales + (MODE == WEIGHT_GRAD ? run * a_stride + upper / BLOCK : upper * a_stride);
      const u8* lower_scale = problem.a.scales + lower * a_stride;
      const u8* column_scale = problem.b.scales +
          (MODE == WEIGHT_GRAD ? run * b_stride + block : (i64(tile.group) * blocks_across + block) * b_stride);

      auto multiply_run = [&](int steps_left, bool is_first) {
        u32 upper_byte = __ldg(upper_scale), column_byte = __ldg(column_scale);
        u32 lower_byte = MODE == WEIGHT_GRAD ? upper_byte : __ldg(lower_scale);
        upper_scale += MODE == WEIGHT_GRAD ? a_stride : RUN / BLOCK, lower_scale += RUN / BLOCK;
        column_scale += MODE == WEIGHT_GRAD ? b_stride : RUN / BLOCK;

        u32 held;
        float upper_factor, lower_factor, column_factors[BLOCKS];
#pragma unroll
        for (int step = 0; step < STEPS_PER_RUN; ++step) {
          if (step == STEPS_PER_RUN - 1) {  // the scales have arrived, and the tensor cores are busy
            upper_factor = scale_to_float(upper_byte), lower_factor = scale_to_float(lower_byte);
#pragma unroll
            for (int i = 0; i < BLOCKS; ++i)
              column_factors[i] = __shfl_sync(ALL_LANES, scale_to_float(column_byte), i);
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
          if (is_first) {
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
  }
  if (lane == 0) tma_store_wait();
}

template <Mode MODE, class Out>
__global__ void __cluster_dims__(2) __launch_bounds__((CONSUMER_WARPS + PRODUCER_WARPS) * 32, 1)
grouped_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
             const __grid_constant__ TensorMap out, const __grid_constant__ TensorMap second_out,
             const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) u8 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  static_assert(sizeof(shared) <= 227 * 1024);
  if (threadIdx.x < STAGES) {
    // For TOKENS, each producer warp arrives for its indices, and each thread for its copies.
    barrier_init(shared_address(&shared.full[threadIdx.x]), MODE == TOKENS ? PRODUCER_WARPS * 33 : 1);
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
    if (MODE == TOKENS || threadIdx.x == CONSUMER_WARPS * 32) produce<MODE>(shared, a, b, problem);
    __syncwarp();
    cluster_sync();
  }
}
