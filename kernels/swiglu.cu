// SwiGLU, the router's score and the cast for the down projection, in one pass.
#include "swiglu.cuh"

template <bool GPT_OSS, bool BEFORE, bool TIE>
__global__ void __launch_bounds__(256)
    swiglu(const bf16* pre, Gating gating, float limit, MX out, int rows, int hidden) {
  using Units = Swiglu<GPT_OSS, BEFORE>;
  RowRun at(hidden);
  if (at.row >= rows) return;
  bool valid = at.column < hidden;
  int first = Units::column(at.column, 0);
  uint4 vectors[4];
  Units::load(vectors, pre + at.row * 2 * hidden + first, valid);
  float score = gating.scores ? __ldg(gating.scores + __ldg(gating.slot_of + at.row)) : 1;
  const float* bias = nullptr;
  if (GPT_OSS && gating.bias && valid)
    bias = gating.bias + i64(gating.groups.group_of(at.row)) * 2 * hidden + first;
  Units units(vectors, bias, score, limit);

  float x[16], after = BEFORE ? 1 : score;
#pragma unroll
  for (int i = 0; i < 16; ++i) x[i] = units.unit(i).value;
  u32 scale = TIE ? warp_max(scale_of(x, after)) : block_max(scale_of(x, after));
  if (valid) store16(out, at.row, at.column, quantize16(x, scale, after), scale);
}
