// A persistent grouped GEMM on Hopper's FP8 tensor cores; gemm_tiles.cuh has the problems.
//
// A producer feeds a ring of stages by TMA, and two consumer warpgroups take 64 rows each.
// Hopper's FP8 accumulator keeps only about 14 bits, so after each run of 512 values the consumers
// add it to an fp32 sum. The scales are tied over the same run, and ride on that addition for free.
// The sum also frees the accumulator: a tile is written out while the next one is multiplied.
#include "gemm_producer.cuh"

constexpr int STEPS_PER_RUN = RUN / TILE_K, STAGGER_CYCLES = 600;

// Writes one warp's 16 rows of a finished tile, 128 bytes of each row at a time.
template <Mode MODE, class Out>
struct Writer {
  static constexpr int COLUMNS = 128 / sizeof(Out), CHUNKS = TILE_N / COLUMNS;
  const TensorMap* map;
  int row, column, rows = 0;
  u32 buffer;

  // Takes over a tile whose sum is complete.
  __device__ void accept(const Tile& tile, int warp, const TensorMap& out,
                         const TensorMap& second_out, const Problem& problem) {
    map = &out, row = tile.row + warp * WARP_ROWS, column = tile.column;
    rows = min(tile.rows - warp * WARP_ROWS, WARP_ROWS);
    if (MODE != WEIGHT_GRAD) return;
    if (problem.parts == 2) {
      if (row / BLOCK % 2) map = &second_out;
      row = row / (2 * BLOCK) * BLOCK + row % BLOCK;
    }
    row += tile.group * int(problem.rows_per_group);
  }

  __device__ void write(const float (&sum)[TILE_N / 2], int chunk, const Problem& problem) {
    int lane = threadIdx.x % 32, first = column + chunk * COLUMNS;
    if (rows <= 0 || first >= problem.n) return;
    if (MODE != SCATTER && lane == 0) tma_store_wait();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* x = sum + (chunk * 4 + i) * COLUMNS / 8;
      if constexpr (sizeof(Out) == 2) {
        store_matrices(buffer + swizzled(lane % 16, i * 32 + lane / 16 * 16), pack_bf16(x[0], x[1]),
                       pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7]));
      } else {
        store_pair(buffer + swizzled(lane / 4, i * 32 + lane % 4 * 8), x[0], x[1]);
        store_pair(buffer + swizzled(lane / 4 + 8, i * 32 + lane % 4 * 8), x[2], x[3]);
      }
    }
    if (MODE != SCATTER) fence_for_tma();
    __syncwarp();

    if constexpr (MODE == SCATTER) {  // TMA cannot, so eight lanes store each row
      int own = first + lane % 8 * COLUMNS / 8;
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        int i = pass * 4 + lane / 8;
        i64 token = __ldg(problem.slot_of + row + min(i, rows - 1));
        uint4 bytes = load_shared(buffer + swizzled(i, lane % 8 * 16));
        Out* target = reinterpret_cast<Out*>(problem.out) + token * problem.n + own;
        if (i < rows && own < problem.n) __stcs(reinterpret_cast<uint4*>(target), bytes);
      }
    } else if (lane == 0) {
      // The map's last two axes both step by one row, and the first of them is 16 long. Starting
      // late on that one clips the box at the group's end, so the next group's rows are safe.
      tma_store(*map, {first, WARP_ROWS - rows, row + rows}, buffer,
                sizeof(Out) == 4 && problem.accumulate);
    }
  }
};

template <Mode MODE, class Out>
__device__ void consume(Shared& shared, const TensorMap& out, const TensorMap& second_out,
                        const Problem& problem) {
  constexpr int CHUNKS = Writer<MODE, Out>::CHUNKS, BLOCKS = TILE_N / BLOCK;
  // The shuffle tells the compiler that the whole warp agrees.
  int lane = threadIdx.x % 32, warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  float partial[TILE_N / 2], sum[TILE_N / 2] = {};
  Writer<MODE, Out> writer{.buffer = shared_address(shared.out[warp])};
  Ring ring;
  auto acquire = [&] {
    barrier_wait(shared_address(&shared.full[ring.stage]), ring.phase);
    if (MODE == GATHER) barrier_wait(shared_address(&shared.gathered[ring.stage]), ring.phase);
  };
  auto release = [&](u32 stage) {
    if (lane < 2) barrier_arrive_at(shared_address(&shared.empty[stage]), lane);
  };
  // A late start for one warpgroup lasts, and then each multiplies while the other adds up.
  acquire();
  for (u32 began = clock(); warp >= 4 && u32(clock()) - began < STAGGER_CYCLES;) {
  }

  while (true) {
    acquire();
    Tile tile = shared.tile;
    auto row_of_a = [&](int row) {
      row = max(min(row + warp * WARP_ROWS, tile.rows - 1), 0);
      return MODE == GATHER ? shared.tokens[row] : tile.row + row;
    };
    int upper = row_of_a(lane / 4), lower = row_of_a(lane / 4 + 8);  // this thread's two rows
    barrier_arrive(shared_address(&shared.tile_read));

    int steps = __shfl_sync(ALL_LANES, tile.steps, 0);
    bool idle = steps <= 0 || __shfl_sync(ALL_LANES, tile.rows, 0) <= warp / 4 * 64;
    if (idle) {  // nothing for this warpgroup to multiply: it only passes the stages on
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
      // Lane i fetches the scale of b's i-th 32 columns.
      int blocks_across = problem.n / BLOCK;
      int block = min(tile.column / BLOCK + min(lane, BLOCKS - 1), blocks_across - 1);
      i64 run = first_run(tile.group, tile.start);
      i64 a_stride = problem.a.scale_stride, b_stride = problem.b.scale_stride;
      const u8* upper_scale =
          problem.a.scales +
          (MODE == WEIGHT_GRAD ? run * a_stride + upper / BLOCK : upper * a_stride);
      const u8* lower_scale = problem.a.scales + lower * a_stride;
      const u8* column_scale =
          problem.b.scales + (MODE == WEIGHT_GRAD
                                  ? run * b_stride + block
                                  : (i64(tile.group) * blocks_across + block) * b_stride);

      auto multiply_run = [&](int steps_left, bool is_first) {
        u32 upper_byte = __ldg(upper_scale), column_byte = __ldg(column_scale);
        u32 lower_byte = MODE == WEIGHT_GRAD ? upper_byte : __ldg(lower_scale);
        upper_scale += MODE == WEIGHT_GRAD ? a_stride : RUN / BLOCK, lower_scale += RUN / BLOCK;
        column_scale += MODE == WEIGHT_GRAD ? b_stride : RUN / BLOCK;

        u32 held;  // the stage that the tensor cores may still be reading
        float upper_factor, lower_factor, column_factors[BLOCKS];
#pragma unroll
        for (int step = 0; step < STEPS_PER_RUN; ++step) {
          // By now the scales have arrived, and the tensor cores have work queued.
          if (step == STEPS_PER_RUN - 1) {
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
            if (step) {  // the step before has been read, while this one runs
              wgmma_wait<1>();
              release(held);
            }
            held = ring.stage;
            ring.advance();
          }
          if (is_first) {  // `sum` still holds the tile before: write a part of it each step
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk)
              if (1 + chunk * (STEPS_PER_RUN - 1) / CHUNKS == step)
                writer.write(sum, chunk, problem);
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

    writer.accept(tile, warp, out, second_out, problem);
  }
  if (lane == 0) tma_store_wait();
}

template <Mode MODE, class Out>
__global__ void __cluster_dims__(2) __launch_bounds__((CONSUMER_WARPS + PRODUCER_WARPS) * 32, 1)
    grouped_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                 const __grid_constant__ TensorMap out,
                 const __grid_constant__ TensorMap second_out,
                 const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) u8 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  static_assert(sizeof(shared) <= 227 * 1024);
  if (threadIdx.x < STAGES) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), MODE == GATHER ? PRODUCER_WARPS : 1);
    barrier_init(shared_address(&shared.gathered[threadIdx.x]), PRODUCER_WARPS * 32);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), 2 * CONSUMER_WARPS);
    if (threadIdx.x == 0) barrier_init(shared_address(&shared.tile_read), CONSUMER_WARPS * 32);
    fence_for_tma();
  }
  cluster_sync();

  constexpr int CONSUMER_REGISTERS = MODE == GATHER ? 224 : 232;  // a gather holds eight addresses
  // Each role ends by waiting for the other block, which may still signal this one's barriers.
  if (threadIdx.x < CONSUMER_WARPS * 32) {
    grow_registers<CONSUMER_REGISTERS>();
    consume<MODE, Out>(shared, out, second_out, problem);
    cluster_sync();
  } else {
    shrink_registers<3 * 168 - 2 * CONSUMER_REGISTERS>();
    if (MODE == GATHER || threadIdx.x == CONSUMER_WARPS * 32) produce<MODE>(shared, a, b, problem);
    __syncwarp();
    cluster_sync();
  }
}
