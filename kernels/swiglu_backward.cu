// SwiGLU's gradient, its forward result again, and the score's gradient, in one pass.
//
// A block takes 256 hidden units of 64 rows, half a warp to a row. That is one run of the
// pre-activation's gradient. With TIE, that gradient and the result also become operands of the
// weight gradients (panels.cuh), whose runs go down the rows: a cluster of eight blocks holds one.
#include "panels.cuh"
#include "ptx.cuh"
#include "swiglu.cuh"

constexpr int THREADS = 128, ROWS = 64, UNITS = RUN / 2, PEERS = RUN / ROWS;
constexpr int ROWS_AT_ONCE = THREADS / 16;
// A lane makes three vectors of 16 values: two halves of the gradient, then the result.
constexpr int RESULT = 2, VECTORS = 3 * 16, BLOCKS = VECTORS / 2;

struct Gradients {
  MX pre, hidden;  // in rows; `hidden` may be null, and with TIE it is
  float* scores;   // [pieces of 256 units, rows], for sum_scores
  i64 rows;
  bf16* biased;  // gpt-oss: the gradient where the bias enters; may be null
};

// The gradient's, then the result's. All null if no weight needs a gradient.
struct Operands {
  MX partners[2], panels[2];
  int* tokens;
};

struct Shared {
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
template <bool GPT_OSS, bool BEFORE>
__device__ float differentiate(float (&x)[3][16], const Swiglu<GPT_OSS, BEFORE>& units) {
  float *d = x[0], dot = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    auto unit = units.unit(i);
    int gate = units.gate_at(i), up = units.up_at(i);
    float grad = x[RESULT][i];
    d[gate] = grad * unit.gate_slope, d[up] = grad * unit.up_slope, x[RESULT][i] = unit.value;
    // Either GEMM is linear in the score, so its gradient needs no expert output.
    dot += BEFORE ? d[gate] * units.pre[gate] + d[up] * units.pre[up] : grad * unit.value;
  }
  return dot;
}

// Writes `lanes` vectors of each row, from `first` on. `out` is contiguous.
template <bool TIE>
__device__ void write_rows(Shared& shared, const Share& share, const MX& out, u32 first,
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
__device__ inline void tie_columns(Shared& shared, const Share& share) {
  if (threadIdx.x < BLOCKS) {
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
__device__ inline void write_columns(Shared& shared, const Share& share, const Operands& operands,
                                     u32 hidden) {
  auto [run, number, piece, top, rows] = share;
#pragma unroll 1
  for (u32 cell = threadIdx.x; cell < ROWS / 16 * VECTORS; cell += THREADS) {
    u32 row = cell % (ROWS / 16) * 16, index = cell / (ROWS / 16), which = index / 32;
    u32 column = (which ? piece * 16 + index - 32 : piece * 32 + index) * 16;
    const MX& panels = operands.panels[which];
    u32 width = which ? hidden : 2 * hidden;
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

template <bool GPT_OSS, bool BEFORE, bool TIE>
__global__ void __cluster_dims__(TIE ? PEERS : 1) __launch_bounds__(THREADS, GPT_OSS ? 3 : 4)
    swiglu_backward(const bf16* grad, const bf16* pre, Gating gating, float limit, Gradients out,
                    const __grid_constant__ Operands operands, u32 top_k, u32 hidden) {
  using Units = Swiglu<GPT_OSS, BEFORE>;
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  static_assert(sizeof(shared) <= 52 * 1024);
  u32 pieces = ceil_div(hidden, UNITS), cluster = blockIdx.x / PEERS;
  int number = cluster / pieces, piece = cluster % pieces, top = blockIdx.x % PEERS * ROWS;
  Run run = find_run(gating.groups, number);
  if (top / PANEL * PANEL >= run.rows) return;
  Share share{run, number, piece, top, min(run.rows - top, ROWS)};
  int rows = share.rows;
  bool transposes = TIE && operands.panels[0].values;

  // Each row is fetched while the one before is computed, and prefetched to L2 before that.
  u32 lane = threadIdx.x % 16, own_row = threadIdx.x / 16, unit = piece * UNITS + lane * 16;
  int valid_rows = unit < hidden ? rows : 0, first_column = Units::column(unit, 0);
  i64 offset = (share.first_row() + own_row) * hidden;
  const bf16 *own_pre = pre + 2 * offset + first_column, *own_grad = grad + offset + unit;
  uint4 next_pre[4], next_grad[2];
  auto prefetch = [&](int row, int turns) {
    if (row + turns * ROWS_AT_ONCE >= valid_rows) return;
    u32 skip = turns * ROWS_AT_ONCE * hidden;
    prefetch_line(lane % 2 ? own_grad + skip : own_pre + 2 * skip);
  };
  auto fetch = [&](int row) {
    Units::load(next_pre, own_pre, row < valid_rows);
#pragma unroll
    for (int i = 0; i < 2; ++i) next_grad[i] = load_vector(own_grad + i * 8, row < valid_rows);
    prefetch(row, 1);
    own_pre += 2 * ROWS_AT_ONCE * hidden, own_grad += ROWS_AT_ONCE * hidden;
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
    if (i < BLOCKS) shared.needed[i] = 0;
    if (operands.tokens && piece == 0) operands.tokens[run.listed(top + i)] = token;
  }
  fetch(own_row);
  __syncthreads();

  // Compute, and cast into shared memory. Both halves of a warp take the same number of turns.
  auto index_of = [&](int v) { return v == RESULT ? 32 + lane : Units::column(lane * 16, v) / 16; };
  const float* bias = nullptr;
  if (gating.bias && valid_rows > 0)
    bias = gating.bias + i64(run.group) * 2 * hidden + first_column;
  int largest[3] = {};
#pragma unroll 1
  for (u32 row = own_row; int(row / 2 * 2) < rows; row += ROWS_AT_ONCE) {
    auto token = shared.tokens[row];
    Units units(next_pre, bias, token.score, limit);
    float x[3][16], after = BEFORE ? 1 : token.score;
#pragma unroll
    for (int i = 0; i < 16; ++i) x[RESULT][i] = element<bf16>(&next_grad[0].x, i);
    fetch(row + ROWS_AT_ONCE);
    float dot = differentiate(x, units);
    if (GPT_OSS && out.biased && int(row) < valid_rows) {
      auto* to = reinterpret_cast<uint4*>(out.biased + (share.first_row() + row) * 2 * hidden +
                                          first_column);
      auto pair = [&](int i) {
        return pack_bf16(x[i / 16][i % 16] * after, x[i / 16][i % 16 + 1] * after);
      };
#pragma unroll
      for (int i = 0; i < 32; i += 8) to[i / 8] = {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)};
    }

    float factors[3] = {token.score, token.score, after};
    u32 own[3];
#pragma unroll
    for (int v = 0; v < 3; ++v) own[v] = scale_of(x[v], factors[v]);
    u32 both = max(own[0], own[1]) | own[RESULT] << 16;
#pragma unroll
    for (int step = 8; step; step /= 2) {
      dot += __shfl_xor_sync(ALL_LANES, dot, step);
      if (TIE) both = __vmaxu2(both, __shfl_xor_sync(ALL_LANES, both, step));
    }

    int folded[2];
#pragma unroll
    for (int v = 0; v < 3; ++v) {
      // gpt-oss's two halves are one block. Otherwise the next lane has the rest of it.
      bool is_shared = TIE || (GPT_OSS && v != RESULT);
      u32 scale = is_shared ? both >> v / RESULT * 16 & 0xffff : block_max(own[v]);
      shared.vector(row, index_of(v)) = quantize16(x[v], scale, factors[v]);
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
  for (int v = 0; transposes && v < 3; ++v) atomicMax(&shared.needed[index_of(v) / 2], largest[v]);
  __syncthreads();
  if (transposes) cluster_arrive();  // before the rows' stores, which it would wait for

  write_rows<TIE>(shared, share, out.pre, 0, 32);
  if (!TIE && out.hidden.values) write_rows<TIE>(shared, share, out.hidden, 32, 16);
  if (!transposes) return;

  cluster_wait();
  tie_columns(shared, share);
  cluster_arrive<true>();
  write_columns(shared, share, operands, hidden);
  cluster_wait();  // a block must outlive its peers' reads
}
