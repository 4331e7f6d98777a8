// SwiGLU, the router's score and the cast for the down projection, in one pass.
#include "swiglu.cuh"

template <bool GPT_OSS, bool TIE>
__global__ void __launch_bounds__(256)
    swiglu(const bf16* pre, Gating gating, float limit, MX out, int rows, int hidden) {
  RowRun at(hidden);
  if (at.row >= rows) return;
  Swiglu<GPT_OSS> units(pre, at, hidden, gating, limit);
  float x[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) x[i] = units.unit(i).value * units.after;
  u32 scale = TIE ? warp_max(scale_of(x)) : block_max(scale_of(x));
  if (at.column < hidden) store16(out, at.row, at.column, quantize16(x, scale), scale);
}
