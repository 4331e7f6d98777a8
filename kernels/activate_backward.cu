// The activation's gradient, its forward result again, and the score's gradient, in one pass.
//
// A block takes one run of the pre-activation in 64 rows, half a warp to a row. With TIE, the
// gradient and the result also become operands of the weight gradients (panels.cuh), whose runs go
// down the rows: a cluster of eight blocks holds one.
#include "activation.cuh"
#include "panels.cuh"
#include "ptx.cuh"

constexpr int THREADS = 128, ROWS = 64, PEERS = RUN / ROWS;
constexpr int ROWS_AT_ONCE = THREADS / 16;
// A lane makes vectors of 16 values: two halves of the gradient, then one or two of the result.
constexpr int RESULT = 2;

struct Gradients {
  MX pre, hidden;  // in rows; `hidden` may be null, and with TIE it is
  float* scores;   // [runs of the pre-activation, rows], for sum_scores
  i64 rows;
  bf16* biased;  // the gradient where the bias enters, if there is one
};

// The gradient's, then the result's. All null if no weight needs a gradient.
struct Operands {
  MX partners[2], panels[2];
  int* tokens;
};

template <class F>
struct Shared {
  static constexpr int RESULTS = 2 / F::INPUTS, VECTORS = (2 + RESULTS) * 16, BLOCKS = VECTORS / 2;
  uint4 values[ROWS * VECTORS + ROWS / 8];
  u8 scales[ROWS][BLOCKS];
  alignas(16) short folded[2][ROWS];
  struct alignas(8) {
    float score;
    short partners[2];
  } tokens[ROWS];
  int needed[BLOCKS], tied[BLOCKS];

  // Padded and swizzled, so that no way of using it conflicts.
  __device__ uint4& vector(u32 row, u32 index) {
    return values[row * VECTORS + row / 16 * 2 + (index ^ index / 8 % 2 * 2)];
  }
};

// The block's share of the problem. It has no rows where it only fills a panel with zeros.
struct Share {
  Run run;
  int number, piece, top, rows;
  __device__ i64 first_row() const { return run.first_row + top; }
};

// Turns x[RESULT] from the result's gradient into the result, and fills the two halves of the
// gradient. None is multiplied by the score yet. Returns the lane's term of the score's gradient.
template <class F>
__device__ float differentiate(float (*x)[16], const Units<F, 2>& units) {
  float *d = x[0], *result = x[RESULT], dot = 0;
#pragma unroll
  for (int i = 0; i < units.COUNT; ++i) {
    Unit unit = units.unit(i);
    int gate = units.gate_at(i), up = units.up_at(i);
    float grad = result[i];
    d[gate] = grad * unit.gate_slope, result[i] = unit.value;
    if (F::GATED) d[up] = grad * unit.up_slope;
    // Either GEMM is linear in the score, so its gradient needs no expert output.
    if (!F::BEFORE) dot += grad * unit.value;
    else if (F::GATED) dot += d[gate] * units.pre[gate] + d[up] * units.pre[up];
    else dot += d[gate] * units.pre[gate];
  }
  return dot;
}

// Writes `lanes` vectors of each row, from `first` on. `out` is contiguous.
template <bool TIE, class F>
__device__ void write_rows(Shared<F>& shared, const Share& share, const MX& out, u32 first,
                           u32 lanes) {
  u32 lane = threadIdx.x % lanes, row = threadIdx.x / lanes, step = THREADS / lanes;
  u32 column = (share.piece * lanes + lane) * 16;
  if (column >= out.value_stride) return;
  u8* values = out.values + (share.first_row() + row) * out.value_stride + column;
  u8* scales = out.scales + (share.first_row() + row) * out.scale_stride + column / BLOCK;
#pragma unroll 4
  for (; int(row) < share.rows; row += step) {
    *reinterpret_cast<uint4*>(values) = shared.vector(row, first + lane);
    if (lane % 2 == 0) *scales = shared.scales[row][TIE ? 0 : (first + lane) / 2];
    values += step * out.value_stride, scales += step * out.scale_stride;
  }
}

// Ties each 32 columns over the cluster's rows.
template <class F>
__device__ void tie_columns(Shared<F>& shared, const Share& share) {
  if (threadIdx.x < shared.BLOCKS) {
    int scale = 0;
#pragma unroll
    for (int peer = 0; peer < PEERS; ++peer)
      if (peer * ROWS < share.run.rows)
        scale = max(scale, int(load_from(shared_address(&shared.needed[threadIdx.x]), peer)));
    shared.tied[threadIdx.x] = to_scale(scale);
  }
  __syncthreads();
}

// A thread takes one vector of 16 rows.
template <class F>
__device__ void write_columns(Shared<F>& shared, const Share& share, const Operands& operands,
                              u32 hidden) {
  constexpr int VECTORS = Shared<F>::VECTORS;
  auto [run, number, piece, top, rows] = share;
#pragma unroll 1
  for (u32 cell = threadIdx.x; cell < ROWS / 16 * VECTORS; cell += THREADS) {
    u32 row = cell % (ROWS / 16) * 16, index = cell / (ROWS / 16), which = index / 32;
    u32 column = (which ? piece * (VECTORS - 32) + index - 32 : piece * 32 + index) * 16;
    const MX& panels = operands.panels[which];
    u32 width = which ? hidden : F::INPUTS * hidden;
    if (column >= width) continue;
    int scale = shared.tied[index / 2];
    if (top + row == 0 && column % BLOCK == 0)
      panels.scales[number * panels.scale_stride + column / BLOCK] = scale;
    uint4 values[16];
    const uint4* first = &shared.vector(row, index);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      values[i] = int(row) + row_at(i) < rows ? first[row_at(i) * VECTORS] : uint4{};
    i64 line = i64(run.panel + top / PANEL) * width + column;
    store_columns(values, SixteenScales(&shared.folded[which][row]), scale,
                  panels.values + line * PANEL + top % PANEL + row);
  }
}

template <class F, bool TIE>
__global__ void __cluster_dims__(TIE ? PEERS : 1)
    __launch_bounds__(THREADS, 3 + F::GATED - F::BIASED)
        activate_backward(const bf16* grad, const bf16* pre, const __grid_constant__ Gating gating,
                          Gradients out, const __grid_constant__ Operands operands, u32 top_k,
                          u32 hidden) {
  using Own = Units<F, 2>;
  constexpr int RESULTS = Shared<F>::RESULTS, MADE = RESULT + RESULTS, UNITS = 16 * Own::COUNT;
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<F>*>(memory);
  static_assert(sizeof(shared) <= (F::GATED ? 52 : 68) * 1024);
  u32 pieces = ceil_div(hidden, UNITS), cluster = blockIdx.x / PEERS;
  int number = cluster / pieces, piece = cluster % pieces, top = blockIdx.x % PEERS * ROWS;
  if (number > first_run(gating.groups.count - 1, gating.groups.rows())) return;  // spare rows
  Run run = find_run(gating.groups, number);
  if (top / PANEL * PANEL >= run.rows) return;
  Share share{run, number, piece, top, min(run.rows - top, ROWS)};
  int rows = share.rows;
  bool transposes = TIE && operands.panels[0].values;

  // Each row is fetched while the one before is computed, and prefetched to L2 before that.
  u32 lane = threadIdx.x % 16, own_row = threadIdx.x / 16, unit = piece * UNITS + lane * Own::COUNT;
  int valid_rows = unit < hidden ? rows : 0, first_column = Own::column(unit, 0);
  i64 offset = (share.first_row() + own_row) * hidden;
  const bf16 *own_pre = pre + F::INPUTS * offset + first_column, *own_grad = grad + offset + unit;
  uint4 next_pre[4], next_grad[2 * RESULTS];
  auto prefetch = [&](int row, int turns) {
    if (row + turns * ROWS_AT_ONCE >= valid_rows) return;
    u32 skip = turns * ROWS_AT_ONCE * hidden;
    prefetch_line(lane % 2 ? own_grad + skip : own_pre + F::INPUTS * skip);
  };
  auto fetch = [&](int row) {
    Own::load(next_pre, own_pre, row < valid_rows);
#pragma unroll
    for (int i = 0; i < 2 * RESULTS; ++i)
      next_grad[i] = load_vector(own_grad + i * 8, row < valid_rows);
    prefetch(row, 1);
    own_pre += F::INPUTS * ROWS_AT_ONCE * hidden, own_grad += ROWS_AT_ONCE * hidden;
  };
  prefetch(own_row, 0);

  // Look up each row's token.
  if (int i = threadIdx.x; i < ROWS) {
    u32 source = share.first_row() + min(i, rows - 1);
    u32 slot = gating.slot_of ? __ldg(gating.slot_of + source) : source, token = slot / top_k;
    auto partner = [&](const MX& x) -> short {
      return transposes ? foldable(__ldg(x.scales + token * x.scale_stride)) - 127 : 0;
    };
    shared.tokens[i] = {gating.scores ? __ldg(gating.scores + slot) : 1,
                        {partner(operands.partners[0]), partner(operands.partners[1])}};
    shared.folded[0][i] = shared.folded[1][i] = 0;
    if (i < shared.BLOCKS) shared.needed[i] = 0;
    if (operands.tokens && piece == 0) operands.tokens[run.listed(top + i)] = token;
  }
  fetch(own_row);
  __syncthreads();

  // Compute, and cast into shared memory. Both halves of a warp take the same number of turns.
  auto index_of = [&](int v) {
    return v >= RESULT ? 32 + lane * RESULTS + v - RESULT : Own::column(lane * Own::COUNT, v) / 16;
  };
  const float* bias = nullptr;
  if (F::BIASED && valid_rows > 0)
    bias = gating.bias + i64(run.group) * F::INPUTS * hidden + first_column;
  int largest[MADE] = {};
#pragma unroll 1
  for (u32 row = own_row; int(row / 2 * 2) < rows; row += ROWS_AT_ONCE) {
    auto token = shared.tokens[row];
    Own units(next_pre, bias, token.score, gating);
    float x[MADE][16], after = F::BEFORE ? 1 : token.score;
#pragma unroll
    for (int i = 0; i < Own::COUNT; ++i)
      x[RESULT + i / 16][i % 16] = element<bf16>(&next_grad[0].x, i);
    fetch(row + ROWS_AT_ONCE);
    float dot = differentiate(x, units);
    if (F::BIASED && int(row) < valid_rows) {
      bf16* to = out.biased + (share.first_row() + row) * F::INPUTS * hidden + first_column;
      auto pair = [&](int i) {
        return pack_bf16(x[i / 16][i % 16] * after, x[i / 16][i % 16 + 1] * after);
      };
#pragma unroll
      for (int i = 0; i < 32; i += 8)
        *reinterpret_cast<uint4*>(to + Own::column(0, i / 16) + i % 16) = {
            pair(i), pair(i + 2), pair(i + 4), pair(i + 6)};
    }

    float factors[2] = {token.score, after};
    u32 own[MADE];
#pragma unroll
    for (int v = 0; v < MADE; ++v) own[v] = scale_of(x[v], factors[v / RESULT]);
    u32 both = max(own[0], own[1]) | max(own[RESULT], own[MADE - 1]) << 16;
#pragma unroll
    for (int step = 8; step; step /= 2) {
      dot += __shfl_xor_sync(ALL_LANES, dot, step);
      if (TIE) both = __vmaxu2(both, __shfl_xor_sync(ALL_LANES, both, step));
    }

    int folded[2];
#pragma unroll
    for (int v = 0; v < MADE; ++v) {
      // Two neighbouring vectors are one block. Otherwise the next lane has the rest of it.
      bool is_shared = TIE || (v < RESULT ? F::LAYOUT != STRIPED : RESULTS == 2);
      u32 scale = is_shared ? both >> v / RESULT * 16 & 0xffff : block_max(own[v]);
      shared.vector(row, index_of(v)) = quantize16(x[v], scale, factors[v / RESULT]);
      if (!TIE && index_of(v) % 2 == 0) shared.scales[row][index_of(v) / 2] = scale;
      folded[v / RESULT] = foldable(scale) + token.partners[v / RESULT];
      if (int(row) < rows)
        largest[v] = max(largest[v], folded[v / RESULT] - min(int(scale - own[v]), MAX_DROP));
    }
    if (lane == 0 && int(row) < rows) {
      if (out.scores) out.scores[piece * out.rows + share.first_row() + row] = dot;
      if (TIE) shared.scales[row][0] = both;
      if (TIE) shared.folded[0][row] = folded[0], shared.folded[1][row] = folded[1];
    }
  }
#pragma unroll
  for (int v = 0; transposes && v < MADE; ++v)
    atomicMax(&shared.needed[index_of(v) / 2], largest[v]);
  __syncthreads();
  if (transposes) cluster_arrive();  // before the rows' stores, which it would wait for

  write_rows<TIE>(shared, share, out.pre, 0, 32);
  if (!TIE && out.hidden.values) write_rows<TIE>(shared, share, out.hidden, 32, 16 * RESULTS);
  if (!transposes) return;

  cluster_wait();
  tie_columns(shared, share);
  cluster_arrive<true>();
  write_columns(shared, share, operands, hidden);
  cluster_wait();  // a block must outlive its peers' reads
}
