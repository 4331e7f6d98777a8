// Stands for a collective in a rehearsal: each block holds its SM until `nanoseconds` after
// `start`. With START it only sets that. TOKENS only names the kernel, for a profile.
#include "mx.cuh"

__device__ inline i64 now() {
  i64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

template <bool TOKENS, bool START>
__global__ void __launch_bounds__(1024) hold(i64* start, i64 nanoseconds) {
  if (threadIdx.x == 0) {
    if (START) *start = now();
    for (i64 end = *start + nanoseconds; now() < end;) __nanosleep(500);
  }
  __syncthreads();
}
