// SwiGLU's gradient and its forward result again, both cast, and the score's gradient, in one pass.
// `grad_scores` is [slots, runs]. `grad_biased` is the gradient where the bias enters, in bf16.
#include "swiglu.cuh"

template <bool GPT_OSS, bool TIE>
__global__ void __launch_bounds__(128)
    swiglu_backward(const bf16* grad, const bf16* pre, Gating gating, float limit, MX grad_pre,
                    MX out, float* grad_scores, bf16* grad_biased, int rows, int hidden) {
  using Units = Swiglu<GPT_OSS>;
  RowRun at(hidden);
  if (at.row >= rows) return;
  bool valid = at.column < hidden;
  float x[16], dot = 0;                 // x is the hidden units' gradient, then their value
  float slopes[2][16], *d = slopes[0];  // the pre-activation's gradient, laid out as it is
  load16(x, grad + at.row * hidden + at.column, valid);
  Units units(pre, at, hidden, gating, limit);

#pragma unroll
  for (int i = 0; i < 16; ++i) {
    auto unit = units.unit(i);
    int gate = Units::gate_at(i), up = Units::up_at(i);
    d[gate] = x[i] * units.after * unit.gate_slope, d[up] = x[i] * units.after * unit.up_slope;
    // Either GEMM is linear in the score, so its gradient needs no expert output.
    dot +=
        gating.score_before ? d[gate] * units.pre[gate] + d[up] * units.pre[up] : x[i] * unit.value;
    x[i] = unit.value * units.after;
  }
  if (gating.scores) {
#pragma unroll
    for (int step = 16; step; step /= 2) dot += __shfl_xor_sync(ALL_LANES, dot, step);
    if (threadIdx.x % 32 == 0)
      grad_scores[i64(__ldg(gating.slot_of + at.row)) * ceil_div(hidden, RUN) + at.run] = dot;
  }
  if (GPT_OSS && grad_biased && valid) {
    uint4* target = reinterpret_cast<uint4*>(grad_biased + at.row * 2 * hidden + units.columns[0]);
#pragma unroll
    for (int i = 0; i < 32; i += 8)
      target[i / 8] = {pack_bf16(d[i], d[i + 1]), pack_bf16(d[i + 2], d[i + 3]),
                       pack_bf16(d[i + 4], d[i + 5]), pack_bf16(d[i + 6], d[i + 7])};
  }

  u32 scale = TIE ? warp_max(scale_of(x)) : block_max(scale_of(x));
  if (valid) store16(out, at.row, at.column, quantize16(x, scale), scale);

#pragma unroll
  for (int i = 0; i < 32; ++i) d[i] *= units.before;
  u32 scales[2] = {scale_of(slopes[0]), scale_of(slopes[1])};
  if (TIE || GPT_OSS) scales[0] = scales[1] = max(scales[0], scales[1]);  // one run, or one block
  if (TIE) {  // with two values to a hidden unit, 16 lanes make a run
#pragma unroll
    for (int step = 8; step; step /= 2)
      scales[0] = scales[1] = max(scales[0], __shfl_xor_sync(ALL_LANES, scales[0], step));
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    scale = TIE || GPT_OSS ? scales[half] : block_max(scales[half]);
    if (valid)
      store16(grad_pre, at.row, units.columns[half], quantize16(slopes[half], scale), scale);
  }
}
