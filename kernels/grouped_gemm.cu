// A persistent grouped GEMM on Hopper's FP8 tensor cores; gemm_tiles.cuh has the problems.
//
// A producer feeds a ring of stages by TMA, and two consumer warpgroups take 64 rows each.
// Hopper's FP8 accumulator keeps only about 14 bits, so after each run of 512 values the consumers
// add it to an fp32 sum. The scales are tied over the same run, and ride on that addition for free.
// The sum also frees the accumulator: a tile is written out while the next one is multiplied.
#include "gemm_writer.cuh"

constexpr int STEPS_PER_RUN = RUN / TILE_K, STAGGER_CYCLES = 600;

// FP8 wgmma cannot transpose an operand, but it takes a from registers, and ldmatrix transposes
// pairs of bytes. Sorting the bytes leaves the tokens in the order of panels.cuh, and the warp's
// even columns in wgmma's upper eight rows.
__device__ inline uint4 sort_bytes(uint4 pairs) {
  return {__byte_perm(pairs.x, pairs.y, 0x6420), __byte_perm(pairs.x, pairs.y, 0x7531),
          __byte_perm(pairs.z, pairs.w, 0x6420), __byte_perm(pairs.z, pairs.w, 0x7531)};
}

template <Mode MODE, bool GATHER, class Out>
__device__ void consume(Shared& shared, const Outputs& outputs, const Problem& problem) {
  constexpr int CHUNKS = TILE_N / CHUNK<Out>, BLOCKS = TILE_N / BLOCK;
  int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  float partial[TILE_N / 2], sum[TILE_N / 2] = {};
  Writer<MODE, Out> writer{shared, outputs, problem, warp};
  Cursor<STAGES> stages{shared.stage_ring};
  Cursor<QUEUED> tiles{shared.tile_ring};
  auto release = [&](u32 slot) {
    u32 empty = shared_address(&shared.stage_ring.empty[slot]);
    if (elect()) barrier_arrive_at(empty, 0), barrier_arrive_at(empty, 1);
  };

  // Queues the next stage's products. The stage before is `held` until its own are done.
  u32 held;
  uint4 pairs[2];  // a weight gradient's next half step of a
  auto load_pairs = [&](int half) {
    u32 rows = shared_address(shared.a[stages.slot]) + swizzled(lane, warp * WARP_ROWS);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      pairs[i] = load_matrices_transposed(rows + (half * 2 + i) * 32 * 128);
  };
  auto multiply_step = [&](bool continues, bool begins, bool more) {
    if (!is_grad(MODE) || begins) stages.wait_full();
    u64 b = wgmma_descriptor(shared_address(shared.b[stages.slot]));
    if constexpr (is_grad(MODE)) {  // in halves, so that one is loaded while the other runs
      if (begins) load_pairs(0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (continues) wgmma_wait<1>();
        uint4 a[2] = {sort_bytes(pairs[0]), sort_bytes(pairs[1])};
        pin(a[0]), pin(a[1]);
        if (half == 0) load_pairs(1);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < 2; ++i)
          wgmma(partial, a[i], b + 2 * (half * 2 + i), continues || half || i);
        wgmma_commit();
        if (continues && half) release(held);
      }
    } else {
      u64 a = wgmma_descriptor(shared_address(shared.a[stages.slot] + warp / 4 * 64 * TILE_K));
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < TILE_K / 32; ++k) wgmma(partial, a + 2 * k, b + 2 * k, continues || k);
      wgmma_commit();
      if (continues) wgmma_wait<1>(), release(held);
    }
    held = stages.slot;
    stages.advance();
    if (is_grad(MODE) && more) stages.wait_full(), load_pairs(0);
  };

  // A late start for one warpgroup lasts, and then each multiplies while the other adds up.
  tiles.wait_full();
  if (shared.tiles[0].depth > 0) stages.wait_full();
  for (u32 began = clock(); warp >= 4 && u32(clock()) - began < STAGGER_CYCLES;) {
  }

  while (true) {
    tiles.wait_full();
    Tile tile = shared.tiles[tiles.slot];
    auto row_of_a = [&](int row) {
      row = max(min(row + warp * WARP_ROWS, tile.rows - 1), 0);
      return GATHER && !is_grad(MODE) ? shared.tokens[tiles.slot][token_place(row)]
                                      : tile.row + row;
    };
    int upper = row_of_a(lane / 4), lower = row_of_a(lane / 4 + 8);  // this thread's two rows
    tiles.pop();

    int depth = tile.depth;
    bool idle = depth <= 0 || tile.rows <= warp / 4 * 64;
    if (idle) {  // nothing for this warpgroup to multiply: it only passes the stages on
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) writer.write(sum, chunk);
      if (depth < 0) break;
#pragma unroll
      for (int i = 0; i < TILE_N / 2; ++i) sum[i] = 0;
#pragma unroll 1
      for (int k = 0; k < depth; k += TILE_K, stages.advance()) {
        stages.wait_full();
        __syncwarp();
        release(stages.slot);
      }
    } else {
      // Lane i fetches the scale of b's i-th 32 columns. In a weight gradient those hold a's too.
      int blocks_across = problem.n / BLOCK;
      int block = min(tile.column / BLOCK + min(lane, BLOCKS - 1), blocks_across - 1);
      i64 a_stride = problem.a.scale_stride, b_stride = problem.b.scale_stride;
      const u8* upper_scale = problem.a.scales + upper * a_stride;
      const u8* lower_scale = problem.a.scales + lower * a_stride;
      const u8* column_scale =
          problem.b.scales + (is_grad(MODE) ? first_run(tile.group, tile.start) * b_stride + block
                                            : (i64(tile.group) * blocks_across + block) * b_stride);

      auto multiply_run = [&](int depth, bool is_first) {
        u32 upper_byte, lower_byte, column_byte = __ldg(column_scale);
        if (!is_grad(MODE)) upper_byte = __ldg(upper_scale), lower_byte = __ldg(lower_scale);
        upper_scale += RUN / BLOCK, lower_scale += RUN / BLOCK;
        column_scale += is_grad(MODE) ? b_stride : RUN / BLOCK;

        float upper_factor = 1, lower_factor = 1, column_factors[BLOCKS];
        auto unpack_scales = [&] {
          if (!is_grad(MODE))
            upper_factor = scale_to_float(upper_byte), lower_factor = scale_to_float(lower_byte);
#pragma unroll
          for (int i = 0; i < BLOCKS; ++i)
            column_factors[i] = __shfl_sync(ALL_LANES, scale_to_float(column_byte), i);
        };
#pragma unroll
        for (int step = 0; step < STEPS_PER_RUN; ++step) {
          // By now the scales have arrived, and the tensor cores have work queued.
          if (!is_grad(MODE) && step == STEPS_PER_RUN - 1) unpack_scales();
          if (step == 0 || step * TILE_K < depth)
            multiply_step(step, is_first && step == 0, (step + 1) * TILE_K < depth);
          if (is_first) {  // `sum` still holds the tile before: write a part of it each step
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; ++chunk)
              if (1 + chunk * (STEPS_PER_RUN - 1) / CHUNKS == step) writer.write(sum, chunk);
          }
        }
        if (is_grad(MODE)) wgmma_wait<1>(), unpack_scales();

        wgmma_wait<0>();
        pin(partial);
        release(held);
#pragma unroll
        for (int i = 0; i < TILE_N / 2; ++i) {
          float factor = (i % 4 < 2 ? upper_factor : lower_factor) * column_factors[i / 16];
          sum[i] = fmaf(partial[i], factor, is_first ? 0 : sum[i]);
        }
      };
      multiply_run(depth, true);
#pragma unroll 1
      while ((depth -= RUN) > 0) multiply_run(depth, false);
    }

    writer.accept(tile);
  }
  tma_store_wait();
}

template <Mode MODE, bool GATHER, class Out>
__global__ void __cluster_dims__(2) __launch_bounds__(384 + GATHER * GATHER_THREADS, 1)
    grouped_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                 const __grid_constant__ Outputs outputs, const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) u8 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  static_assert(sizeof(shared) <= 227 * 1024);
  constexpr int GATHERERS = GATHER ? GATHER_THREADS : 0;
  shared.stage_ring.init(1 + GATHERERS, 2 * CONSUMER_WARPS);
  shared.tile_ring.init(32, (CONSUMER_WARPS + 1) * 32 + GATHERERS);
  shared.run_ring.init(1, GATHER_THREADS);
  fence_for_tma();
  cluster_sync();

  // Each role ends by waiting for the other block, which may still signal this one's barriers.
  int warp = uniform(threadIdx.x / 32);
  if (warp < CONSUMER_WARPS) {
    grow_registers<GATHER && !is_grad(MODE) ? 224 : 232>();
    consume<MODE, GATHER, Out>(shared, outputs, problem);
    cluster_sync();
  } else if (GATHER && warp >= 12) {
    shrink_registers<is_grad(MODE) ? 24 : 40>();
    gather<MODE>(shared, problem);
    cluster_sync();
  } else {
    shrink_registers<GATHER ? 24 : 40>();
    if (warp == SCHEDULER_WARP) schedule<MODE, GATHER>(shared, problem);
    else if (warp == LOADER_WARP) load<MODE, GATHER>(shared, a, b);
    __syncwarp();
    cluster_sync();
  }
}
