// The MXFP8 scale rule, and the loads and conversions that the casts share.
#pragma once

using u8 = unsigned char;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
struct bf16 {
  unsigned short bits;
};
struct e4m3 {
  u8 bits;
};

constexpr int BLOCK = 32;  // values that share a scale
constexpr int RUN = 512;   // values whose scales the Hopper GEMM wants tied: 16 for each lane
constexpr u32 NAN_SCALE = 255;
constexpr u32 ALL_LANES = 0xffffffff;

// A matrix of values with one scale per block. Strides are between rows.
struct MX {
  u8* values;
  u8* scales;
  i64 value_stride, scale_stride;
};

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Most kernels give each warp one run of one row.
struct RowRun {
  i64 row;
  int run, column;  // the column is this lane's first
  __device__ RowRun(int width, u32 block = blockIdx.x) {
    u32 warp = block * (blockDim.x / 32) + threadIdx.x / 32, runs = ceil_div(width, RUN);
    row = warp / runs, run = warp % runs, column = run * RUN + threadIdx.x % 32 * 16;
  }
};

// Unlike fminf and fmaxf, these keep a NaN.
__device__ inline float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The smallest power of two not below amax / 448, as e8m0, for x times `factor`.
template <int N>
__device__ inline u32 scale_of(const float (&x)[N], float factor = 1) {
  float amax = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) amax = max_nan(amax, fabsf(x[i]));
  // 448 is 1.75 * 2^8, so a mantissa above 1.75 must carry into the exponent.
  u32 bits = __float_as_uint(amax * fabsf(factor));
  return bits >= 0x7f800000 ? NAN_SCALE : max(int((bits + 0x1fffff) >> 23) - 8, 0);
}

// Neighbouring lanes hold the two halves of a block.
__device__ inline u32 block_max(u32 scale) {
  return max(scale, __shfl_xor_sync(ALL_LANES, scale, 1));
}
__device__ inline u32 warp_max(u32 scale) { return __reduce_max_sync(ALL_LANES, scale); }

// 255 becomes Inf, which no product turns back into a finite number.
__device__ inline float scale_to_float(u32 scale) {
  u32 bits = scale << 23;
  return __uint_as_float(bits ? bits : 1u << 22);
}

__device__ inline u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ inline float2 unpack_e4m3(unsigned short bytes) {
  float2 pair;
  asm("{ .reg .b32 halves; .reg .b16 low, high;\n"
      "cvt.rn.f16x2.e4m3x2 halves, %2; mov.b32 {low, high}, halves;\n"
      "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(pair.x), "=f"(pair.y)
      : "h"(bytes));
  return pair;
}

// Element i of consecutive words of T.
template <class T>
__device__ inline float element(const u32* words, int i) {
  if (sizeof(T) == 4) return __uint_as_float(words[i]);
  return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
}

// Sixteen bytes, or zeros where there is nothing to read.
__device__ inline uint4 load_vector(const void* from, bool valid) {
  return valid ? __ldg(static_cast<const uint4*>(from)) : uint4{};
}

// Adds eight bf16.
__device__ inline void accumulate(float (&sum)[8], uint4 vector) {
#pragma unroll
  for (int i = 0; i < 8; ++i) sum[i] += element<bf16>(&vector.x, i);
}

template <class T>
__device__ inline void load16(float* x, const T* from, bool valid) {
  uint4 vectors[sizeof(T)];
#pragma unroll
  for (int i = 0; i < sizeof(T); ++i) vectors[i] = load_vector((const uint4*)from + i, valid);
#pragma unroll
  for (int i = 0; i < 16; ++i) x[i] = element<T>(&vectors[0].x, i);
}

template <class T>
__device__ inline void store8(T* to, const float (&x)[8]) {
  if (sizeof(T) == 4) {
    reinterpret_cast<float4*>(to)[0] = {x[0], x[1], x[2], x[3]};
    reinterpret_cast<float4*>(to)[1] = {x[4], x[5], x[6], x[7]};
  } else {
    *reinterpret_cast<uint4*>(to) = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]),
                                     pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
  }
}

// Of x times `factor`.
__device__ inline uint4 quantize16(const float* x, u32 scale, float factor = 1) {
  float inverse = __uint_as_float(scale == NAN_SCALE ? 0x7fffffff : (254 - scale) << 23);
  // Zero times Inf would be NaN. The clamp shrinks only values of x under 2^-119.
  inverse = copysignf(min_nan(inverse * fabsf(factor), 0x1.fp127f), factor);
  uint4 out;
#pragma unroll
  for (int i = 0; i < 4; ++i, x += 4)
    asm("{ .reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "mov.b32 %0, {low, high}; }"
        : "=r"((&out.x)[i])
        : "f"(x[0] * inverse), "f"(x[1] * inverse), "f"(x[2] * inverse), "f"(x[3] * inverse));
  return out;
}

// The same values under another scale. Exact unless one falls below e4m3's normal range.
// The scale may drop by MAX_DROP at most, which is within fp16's exponents.
constexpr int MAX_DROP = 14;
__device__ inline uint4 rescale16(uint4 values, int from, int to) {
  u32 factor;
  asm("cvt.rn.f16x2.f32 %0, %1, %1;"
      : "=r"(factor)
      : "f"(__int_as_float(max(from - to + 127, 0) << 23)));
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("{ .reg .b16 low, high; .reg .b32 a, b;\n"
        "mov.b32 {low, high}, %0;\n"
        "cvt.rn.f16x2.e4m3x2 a, low; cvt.rn.f16x2.e4m3x2 b, high;\n"
        "mul.f16x2 a, a, %1; mul.f16x2 b, b, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 low, a; cvt.rn.satfinite.e4m3x2.f16x2 high, b;\n"
        "mov.b32 %0, {low, high}; }"
        : "+r"((&values.x)[i])
        : "r"(factor));
  return values;
}

__device__ inline void store16(const MX& out, i64 row, int column, uint4 values, u32 scale) {
  *reinterpret_cast<uint4*>(out.values + row * out.value_stride + column) = values;
  if (column % BLOCK == 0) out.scales[row * out.scale_stride + column / BLOCK] = scale;
}
