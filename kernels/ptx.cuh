// Thin wrappers of Hopper's barrier, TMA and wgmma instructions. Addresses are in shared memory.
#pragma once
#include "mx.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

__device__ inline u32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Tells the compiler that the whole warp agrees, so that the value needs no register of each lane.
__device__ inline int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// Added to an address, this is one instruction. The same product in C++ takes up to three.
__device__ inline u64 multiply_wide(u32 a, u32 b) {
  u64 product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

// Arriving publishes this thread's writes to the cluster, unless it is RELAXED.
template <bool RELAXED = false>
__device__ inline void cluster_arrive() {
  if (RELAXED) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  else asm volatile("barrier.cluster.arrive;" ::: "memory");
}
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
__device__ inline void cluster_sync() { cluster_arrive(), cluster_wait(); }

// Reads the same address in block `rank` of the cluster.
__device__ inline u32 load_from(u32 address, u32 rank) {
  asm volatile("mapa.shared::cluster.u32 %0, %0, %1; ld.shared::cluster.u32 %0, [%0];"
               : "+r"(address)
               : "r"(rank)
               : "memory");
  return address;
}

template <int COUNT>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

__device__ inline void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void barrier_wait(u32 barrier, u32 phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra AGAIN; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

__device__ inline void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ inline void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once this thread's `copy_async` calls have landed.
__device__ inline void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Sixteen bytes, or zeros where there is nothing to read. Also fetches what follows into L2.
__device__ inline void copy_async(u32 to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Arrives at the same barrier in block `rank` of the cluster.
__device__ inline void barrier_arrive_at(u32 barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

// Stores a word in block `rank` of the cluster, and counts its bytes at that block's barrier.
__device__ inline void send_word(u32 to, u32 word, u32 barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 to, barrier;\n"
      "mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 barrier, %2, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [to], %1, [barrier]; }" ::"r"(
          to),
      "r"(word), "r"(barrier), "r"(rank)
      : "memory");
}

// Makes writes to shared memory visible to TMA: this thread's, and those that it has waited for.
__device__ inline void fence_for_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// True in one lane of the warp. Unlike a test of the lane, it lets TMA's operands stay uniform.
__device__ inline bool elect() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

__device__ inline void tma_copy(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Give all four coordinates: NVRTC 13.0 can leave one undefined that an initializer omits.
__device__ inline void tma_load(u32 to, const TensorMap& map, int4 at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
      : "memory");
}

// Fills the same address, and signals the same barrier, in both blocks of a pair.
__device__ inline void tma_load_for_pair(u32 to, const TensorMap& map, int4 at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"((unsigned short)0b11)
      : "memory");
}

// A plain store leaves the L2 cache first, so that it does not push out the operands.
__device__ inline void tma_store(const TensorMap& map, int4 at, u32 from, bool add) {
  constexpr u64 EVICT_FIRST = 0x12f0000000000000;
  if (add)
    asm volatile(
        "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group"
        " [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
        : "memory");
  else
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
        " [%0, {%1, %2, %3, %4}], [%5], %6;" ::"l"(&map),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from), "l"(EVICT_FIRST)
        : "memory");
}

// Waits until this thread's stores have read their shared memory.
__device__ inline void tma_store_wait() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Four 8x8 matrices of 16-bit values. Each lane gives the address of one row.
__device__ inline void store_matrices(u32 to, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

// The same shape, read so that each lane gets two rows of one column, not two columns of one row.
__device__ inline uint4 load_matrices_transposed(u32 from) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

__device__ inline void store_word(u32 to, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

__device__ inline void store_pair(u32 to, float a, float b) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(a), "f"(b) : "memory");
}

__device__ inline uint4 load_shared(u32 from) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

// Rows of 128 bytes in the 128-byte swizzle, 1024 bytes from one group of eight rows to the next.
__device__ inline u64 wgmma_descriptor(u32 address) {
  return (address & 0x3ffff) >> 4 | u64(1024 >> 4) << 32 | u64(1) << 62;
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving a use of the accumulators above the wait for them.
template <int N>
__device__ inline void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// Stops the compiler from moving their computation below `wgmma_begin`.
__device__ inline void pin(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

// A thread's accumulators for a width, and their names in the instruction.
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS_64 SIXTEEN(0), SIXTEEN(16)
#define SUMS_128 SUMS_64, SIXTEEN(32), SIXTEEN(48)
#define SUMS_192 SUMS_128, SIXTEEN(64), SIXTEEN(80)
#define TEN(i)                                                                                     \
  "%" #i "0, %" #i "1, %" #i "2, %" #i "3, %" #i "4, %" #i "5, %" #i "6, %" #i "7, %" #i "8, %" #i \
  "9, "
#define NAMES_64 TEN() TEN(1) TEN(2) "%30, %31"
#define NAMES_128 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63"
#define NAMES_192 \
  TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) "%90, %91, %92, %93, %94, %95"

// The flag, b and a are the operands that follow the accumulators.
#define WGMMA(N, FLAG, B, A, ...)                            \
  if constexpr (WIDTH == N)                                  \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " FLAG    \
               ", 0;\n"                                      \
               "wgmma.mma_async.sync.aligned.m64n" #N        \
               "k32.f32.e4m3.e4m3 "                          \
               "{" NAMES_##N "}, " A ", " B ", add, 1, 1; }" \
               : SUMS_##N                                    \
               : "r"(int(add)), "l"(b), __VA_ARGS__)

// d = a @ b.T, plus d if `add`, for 64 rows of a, WIDTH of b and 32 values of the contraction.
template <int WIDTH>
__device__ inline void wgmma(float (&d)[WIDTH / 2], u64 a, u64 b, bool add) {
  WGMMA(64, "%32", "%33", "%34", "l"(a));
  WGMMA(128, "%64", "%65", "%66", "l"(a));
  WGMMA(192, "%96", "%97", "%98", "l"(a));
}

// The same with a in registers, which stay in use until the wait.
template <int WIDTH>
__device__ inline void wgmma(float (&d)[WIDTH / 2], uint4 a, u64 b, bool add) {
  WGMMA(64, "%32", "%33", "{%34, %35, %36, %37}", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));
  WGMMA(128, "%64", "%65", "{%66, %67, %68, %69}", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));
  WGMMA(192, "%96", "%97", "{%98, %99, %100, %101}", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));
}
