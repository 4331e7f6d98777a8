// SwiGLU on one lane's 16 hidden units, for the forward and the backward kernel.
#pragma once
#include "groups.cuh"

struct Gating {
  const float* scores;  // by slot; null for a dense FFN
  const int* slot_of;
  const float* bias;  // gpt-oss only, and may be null
  Groups groups;
};

// Of `slope` times x. Unlike __expf, this spends no instructions on subnormal results.
__device__ inline float fast_sigmoid(float x, float slope) {
  x *= -1.442695041f * slope;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A pre-activation row alternates 32 gate and 32 up values. GPT_OSS alternates single values,
// clamps both, steepens the sigmoid and adds one to `up`. The score scales the expert's input if
// it comes BEFORE, and otherwise its result, which is left to the caller.
template <bool GPT_OSS, bool BEFORE>
struct Swiglu {
  float pre[32];  // as the GEMM left it, in two halves of 16
  float bias[32] = {};
  float score, limit;

  static __device__ constexpr int gate_at(int i) { return GPT_OSS ? 2 * i : i; }
  static __device__ constexpr int up_at(int i) { return GPT_OSS ? 2 * i + 1 : 16 + i; }

  // Where a half lies in the row, for the lane whose first hidden unit is `unit`.
  static __device__ constexpr int column(u32 unit, int half) {
    return GPT_OSS ? 2 * unit + half * 16 : (unit / BLOCK * 2 + half) * BLOCK + unit % BLOCK;
  }

  // `first` is where the first half lies.
  static __device__ void load(uint4 (&vectors)[4], const bf16* first, bool valid) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      vectors[i] = load_vector(first + column(0, i / 2) + i % 2 * 8, valid);
  }

  // `first_bias` likewise, or null.
  __device__ Swiglu(const uint4 (&vectors)[4], const float* first_bias, float score, float limit)
      : score(score), limit(limit) {
#pragma unroll
    for (int i = 0; i < 32; ++i) pre[i] = element<bf16>(&vectors[0].x, i);
#pragma unroll
    for (int half = 0; GPT_OSS && half < 2; ++half)
      load16(bias + half * 16, first_bias + column(0, half), first_bias);
  }

  struct Unit {
    float value, gate_slope, up_slope;
  };

  __device__ Unit unit(int i) const {
    constexpr float ALPHA = GPT_OSS ? 1.702f : 1;
    float gate = pre[gate_at(i)], up = pre[up_at(i)];
    if (BEFORE) gate *= score, up *= score;
    bool gate_live = true, up_live = true;
    if (GPT_OSS) {
      gate += bias[gate_at(i)], up += bias[up_at(i)];
      gate_live = gate <= limit, up_live = fabsf(up) <= limit;
      gate = min_nan(gate, limit), up = max_nan(min_nan(up, limit), -limit) + 1;
    }
    float sigmoid = fast_sigmoid(gate, ALPHA), silu = gate * sigmoid, value = silu * up;
    float gate_slope = fmaf(sigmoid, up - ALPHA * value, ALPHA * value);
    return {value, gate_slope * gate_live, silu * up_live};
  }
};
