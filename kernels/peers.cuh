// Reading other GPUs' memory. Such a kernel has few blocks, so that GEMMs can run beside it, and
// each keeps many loads in flight. Barriers before and after it do all the ordering.
#pragma once
#include "mx.cuh"

constexpr int THREADS = 1024, IN_FLIGHT = 8;

// `Outboxes` in formats.py.
struct Outbox {
  i64 address, seat;

  template <class T>
  __device__ const T* at(i64 byte) const {
    return reinterpret_cast<const T*>(address + byte);
  }
};

__device__ inline int first_warp() { return (blockIdx.x * THREADS + threadIdx.x) / 32; }
__device__ inline int warps() { return gridDim.x * THREADS / 32; }
