// SwiGLU on one lane's 16 hidden units, for the forward and the backward kernel.
#pragma once
#include "groups.cuh"

struct Gating {
  const float* scores;  // by slot; null for a dense FFN
  const int* slot_of;
  i64 score_before;
  const float* bias;  // gpt-oss only, and may be null
  Groups groups;
};

// A pre-activation row alternates 32 gate and 32 up values. GPT_OSS alternates single values,
// clamps both, steepens the sigmoid and adds one to `up`.
template <bool GPT_OSS>
struct Swiglu {
  float pre[32];  // as the GEMM left it, in two halves of 16
  float bias[32] = {};
  float before = 1, after = 1, limit;  // the score is one of the first two
  int columns[2];                      // where the halves lie in the row

  static __device__ constexpr int gate_at(int i) { return GPT_OSS ? 2 * i : i; }
  static __device__ constexpr int up_at(int i) { return GPT_OSS ? 2 * i + 1 : 16 + i; }

  __device__ Swiglu(const bf16* rows, const RowRun& at, int hidden, const Gating& gating,
                    float limit)
      : limit(limit) {
    columns[0] = GPT_OSS ? 2 * at.column : at.column / BLOCK * 2 * BLOCK + at.column % BLOCK;
    columns[1] = columns[0] + (GPT_OSS ? 16 : BLOCK);
    bool valid = at.column < hidden;
    load16(pre, rows + at.row * 2 * hidden + columns[0], valid);
    load16(pre + 16, rows + at.row * 2 * hidden + columns[1], valid);
    if (gating.scores) {
      float score = __ldg(gating.scores + __ldg(gating.slot_of + at.row));
      before = gating.score_before ? score : 1, after = gating.score_before ? 1 : score;
    }
    if (GPT_OSS && gating.bias) {
      const float* own = gating.bias + i64(gating.groups.group_of(at.row)) * 2 * hidden;
      load16(bias, own + columns[0], valid);
      load16(bias + 16, own + columns[1], valid);
    }
  }

  struct Unit {
    float value, gate_slope, up_slope;
  };

  __device__ Unit unit(int i) const {
    constexpr float ALPHA = GPT_OSS ? 1.702f : 1;
    float gate = pre[gate_at(i)] * before, up = pre[up_at(i)] * before;
    bool gate_live = true, up_live = true;
    if (GPT_OSS) {
      gate += bias[gate_at(i)], up += bias[up_at(i)];
      gate_live = gate <= limit, up_live = fabsf(up) <= limit;
      gate = min_nan(gate, limit), up = max_nan(min_nan(up, limit), -limit) + 1;
    }
    float sigmoid = __fdividef(1, 1 + __expf(-ALPHA * gate)), silu = gate * sigmoid;
    return {silu * up, up * (sigmoid + ALPHA * silu * (1 - sigmoid)) * gate_live, silu * up_live};
  }
};
