// Transposes 16 rows of 8 or 16 bytes in one thread's registers.
#pragma once
#include "mx.cuh"

__device__ inline void transpose4x4(u32& a, u32& b, u32& c, u32& d) {
  u32 ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  u32 cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  a = __byte_perm(ab_low, cd_low, 0x5410), b = __byte_perm(ab_low, cd_low, 0x7632);
  c = __byte_perm(ab_high, cd_high, 0x5410), d = __byte_perm(ab_high, cd_high, 0x7632);
}

// Calls store(j, bytes) with each column j of `rows`, which it overwrites.
template <class Row, class Store>
__device__ inline void for_each_column(Row (&rows)[16], Store store) {
#pragma unroll
  for (int word = 0; word < sizeof(Row) / 4; ++word) {
    auto at = [&](int i) -> u32& { return (&rows[i].x)[word]; };
#pragma unroll
    for (int i = 0; i < 16; i += 4) transpose4x4(at(i), at(i + 1), at(i + 2), at(i + 3));
#pragma unroll
    for (int j = 0; j < 4; ++j) store(word * 4 + j, uint4{at(j), at(4 + j), at(8 + j), at(12 + j)});
  }
}
