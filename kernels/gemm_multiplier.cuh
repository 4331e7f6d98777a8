// A consumer warpgroup's products: from the ring of stages to its accumulator, one step at a time.
#pragma once
#include "gemm_producer.cuh"

// FP8 wgmma cannot transpose an operand, but it takes a from registers, and ldmatrix transposes
// pairs of bytes. Sorting the bytes leaves the tokens in the order of panels.cuh, and the warp's
// even columns in wgmma's upper eight rows.
__device__ inline uint4 sort_bytes(uint4 pairs) {
  return {__byte_perm(pairs.x, pairs.y, 0x6420), __byte_perm(pairs.x, pairs.y, 0x7531),
          __byte_perm(pairs.z, pairs.w, 0x6420), __byte_perm(pairs.z, pairs.w, 0x7531)};
}

template <Mode MODE>
struct Multiplier {
  Shared& shared;
  int warp;
  Cursor<STAGES> stages{shared.stage_ring};
  u32 held;        // the stage that the tensor cores may still be reading
  uint4 pairs[2];  // a weight gradient's next half step of a
  u32 other_block = uniform(blockIdx.x % 2 ^ 1);  // or it is read anew between two wgmma

  __device__ Multiplier(Shared& shared, int warp) : shared(shared), warp(warp) {}

  // Each thread arrives for itself, which racecheck can verify, and each warp at the other block.
  __device__ void release(u32 slot) {
    u32 empty = shared_address(&shared.stage_ring.empty[slot]);
    barrier_arrive(empty);
    if (elect()) barrier_arrive_at(empty, other_block);
  }

  __device__ void load_pairs(int half) {
    u32 a = shared_address(shared.a[stages.slot]) + swizzled(threadIdx.x % 32, warp * WARP_ROWS);
#pragma unroll
    for (int i = 0; i < 2; ++i) pairs[i] = load_matrices_transposed(a + (half * 2 + i) * 32 * 128);
  }

  // Comes before each step. By the letter of PTX, rows that cp.async gathered need a proxy fence
  // before wgmma reads them. It would cost 1% of the layer. The barrier completes only once they
  // are in shared memory, and CUTLASS's cp.async main loop on sm_90 relies on the same.
  __device__ void acquire() {
    stages.wait_full();
    if (is_grad(MODE)) load_pairs(0);
  }

  // Queues a stage's products. If the step `continues` a run, it adds them to the accumulator.
  template <int WIDTH>
  __device__ void step(float (&partial)[WIDTH / 2], bool continues) {
    u64 b = wgmma_descriptor(shared_address(shared.b[stages.slot]));
    if constexpr (is_grad(MODE)) {  // in halves, so that one is loaded while the other runs
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (continues) wgmma_wait<1>();
        uint4 a[2] = {sort_bytes(pairs[0]), sort_bytes(pairs[1])};
        pin(a[0]), pin(a[1]);
        if (half == 0) load_pairs(1);
        wgmma_begin();
#pragma unroll
        for (int i = 0; i < 2; ++i)
          wgmma<WIDTH>(partial, a[i], b + 2 * (half * 2 + i), continues || half || i);
        wgmma_commit();
        if (continues && half) release(held);
      }
    } else {
      u64 a = wgmma_descriptor(
          shared_address(shared.a[stages.slot] + warp / 4 * WARPGROUP_ROWS * TILE_K));
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < TILE_K / 32; ++k)
        wgmma<WIDTH>(partial, a + 2 * k, b + 2 * k, continues || k);
      wgmma_commit();
      if (continues) wgmma_wait<1>(), release(held);
    }
    held = stages.slot;
    stages.advance();
  }

  // After this, `partial` holds the run's products.
  template <int N>
  __device__ void finish_run(float (&partial)[N]) {
    wgmma_wait<0>();
    pin(partial);
    release(held);
  }

  // Only passes a tile's stages on.
  __device__ void skip(int depth) {
#pragma unroll 1
    for (int k = 0; k < depth; k += TILE_K, stages.advance()) {
      stages.wait_full();
      __syncwarp();
      release(stages.slot);
    }
  }
};
