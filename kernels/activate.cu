// The activation, the router's score and the cast for the down projection, in one pass.
#include "activation.cuh"

template <class F, bool TIE>
__device__ void activate_run(RowRun at, const bf16* pre, const Gating& gating, const MX& out,
                             int hidden) {
  using Own = Units<F, F::INPUTS>;
  bool valid = at.column < hidden;
  int first = Own::column(at.column, 0);
  uint4 vectors[2 * F::INPUTS];
  Own::load(vectors, pre + at.row * F::INPUTS * hidden + first, valid);
  float score = gating.scores ? __ldg(gating.scores + __ldg(gating.slot_of + at.row)) : 1;
  const float* bias = nullptr;
  if (F::BIASED && valid)
    bias = gating.bias + i64(gating.groups.group_of(at.row)) * F::INPUTS * hidden + first;
  Own units(vectors, bias, score, gating);

  float x[16], after = F::BEFORE ? 1 : score;
#pragma unroll
  for (int i = 0; i < 16; ++i) x[i] = units.unit(i).value;
  u32 scale = TIE ? warp_max(scale_of(x, after)) : block_max(scale_of(x, after));
  if (valid) store16(out, at.row, at.column, quantize16(x, scale, after), scale);
}

// The grid may be smaller than the rows: only the device knows how many of them are spare.
template <class F, bool TIE>
__global__ void __launch_bounds__(256)
    activate(const bf16* pre, const __grid_constant__ Gating gating, MX out, int hidden) {
  int rows = gating.groups.rows();
#pragma unroll 1
  for (u32 block = blockIdx.x;; block += gridDim.x) {
    RowRun at(hidden, block);
    if (at.row >= rows) return;
    activate_run<F, TIE>(at, pre, gating, out, hidden);
  }
}
