// The row-wise cast. Each token is read once and written to each of its rows.
// With TIE, a run's blocks then move to their largest scale. Doing that as a second step makes the
// result the same when `In` is e4m3: tokens that were cast on another rank.
#include "mx.cuh"

template <class In, bool TIE>
__global__ void __launch_bounds__(256)
    cast_rows(MX in, MX out, const int* __restrict__ row_of, int top_k, int tokens, int width) {
  RowRun at(width);
  if (at.row >= tokens) return;
  bool valid = at.column < width;
  const In* source = reinterpret_cast<const In*>(in.values) + at.row * in.value_stride + at.column;

  uint4 values;
  u32 scale;
  if constexpr (sizeof(In) == 1) {
    values = load_vector(source, valid);
    scale = valid ? in.scales[at.row * in.scale_stride + at.column / BLOCK] : 0;
  } else {
    float x[16];
    load16(x, source, valid);
    scale = block_max(scale_of(x));
    values = quantize16(x, scale);
  }
  if (TIE) {
    u32 tied = warp_max(scale);
    values = rescale16(values, scale, tied), scale = tied;
  }

  if (!valid) return;
  if (!row_of) return store16(out, at.row, at.column, values, scale);
#pragma unroll 4
  for (int k = 0; k < top_k; ++k) {
    int row = __ldg(row_of + at.row * top_k + k);
    if (row >= 0) store16(out, row, at.column, values, scale);
  }
}
