// A block walks the whole of one sequence, with 32 columns of one head's state in registers, so the
// state is read once and written once. Half a warp shares a quad of columns, and each of its lanes
// has some of their rows. A token then needs shuffles, but no barrier.
#include "cuda/math.cuh"
#include "cuda/quad.cuh"
#include "cuda/reduce.cuh"
#include "ops/mamba/delta_rule.h"

namespace fd {
namespace {

constexpr int kThreads = 128;
constexpr int kColumnLanes = 16, kBlockQuads = kThreads / kColumnLanes;
// Staging takes one thread for each quad of each token, and so pays the latency of memory once.
constexpr int kStagedTokens = kThreads / kBlockQuads;

// A key has room for kKeyQuads quads.
template <int kKeyQuads>
struct DeltaStage {
  Quad<float> q[kStagedTokens][kKeyQuads], k[kStagedTokens][kKeyQuads];
  Quad<float> v[kStagedTokens][kBlockQuads], out[kStagedTokens][kBlockQuads];
  float decay[kStagedTokens], strength[kStagedTokens], q_dot_k[kStagedTokens];
};

// What a block works on.
struct Columns {
  int64_t span, head, key_head, first;

  FD_SHARED static int64_t tiles(const DeltaRuleParams& params) {
    return ceil_div(params.value_size(), kBlockQuads * kQuad);
  }

  __device__ __forceinline__ static Columns of_block(const DeltaRuleParams& params) {
    // The grid fits 32 bits, and 64-bit division is slow.
    const unsigned count = tiles(params), heads = params.heads(), head = blockIdx.x / count % heads;
    return {blockIdx.x / count / heads, head,
            head / (heads / static_cast<unsigned>(params.key_heads())),
            int64_t{blockIdx.x % count} * kBlockQuads * kQuad};
  }
};

// Several sums that are reduced together.
template <int kCount>
struct Totals {
  float values[kCount];

  __device__ __forceinline__ Totals operator+(Totals other) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) other.values[i] += values[i];
    return other;
  }
};

template <class To, class From>
__device__ __forceinline__ Quad<To> times(const Quad<From>& quad, float factor) {
  Quad<To> product;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) product.values[i] = from_float<To>(quad[i] * factor);
  return product;
}

template <class T, bool kWhole, int kKeyQuads>
__device__ __forceinline__ void stage(const DeltaRuleParams& params, const Columns& columns,
                                      int64_t first_token, int count,
                                      DeltaStage<kKeyQuads>& staged) {
  constexpr int kOwn = kKeyQuads / kBlockQuads;
  const int i = threadIdx.x / kBlockQuads, part = threadIdx.x % kBlockQuads;
  const int64_t token = first_token + i, head = columns.head;
  Quad<T> q[kOwn] = {}, k[kOwn] = {};
  if (i < count) {
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      const int at = (j * kBlockQuads + part) * kQuad;
      q[j] = load_quad<kWhole>(params.q[token][columns.key_head].as<T>(), at);
      k[j] = load_quad<kWhole>(params.k[token][columns.key_head].as<T>(), at);
    }
    const Quad<T> v =
        load_quad<kWhole>(params.v[token][head].as<T>(), columns.first + part * kQuad);
    if (part == 0) {
      const float step = softplus(params.dt[token].real(head) + params.dt_bias.real(head));
      staged.decay[i] = expf(step * params.a.real(head));
      staged.strength[i] = 1 / (1 + expf(-params.beta[token].real(head)));
    }
    staged.v[i][part] = times<float>(v, 1);
  }

  Totals<3> own{};
#pragma unroll
  for (int j = 0; j < kOwn; ++j) {
#pragma unroll
    for (int n = 0; n < kQuad; ++n) {
      own.values[0] = fmaf(q[j][n], q[j][n], own.values[0]);
      own.values[1] = fmaf(k[j][n], k[j][n], own.values[1]);
      own.values[2] = fmaf(q[j][n], k[j][n], own.values[2]);
    }
  }
  const auto [q_q, k_k, q_k] = warp_reduce(own, Sum{}, kBlockQuads).values;
  const float q_factor = params.scale / sqrtf(q_q + DeltaRuleParams::kEps);
  const float k_factor = 1 / sqrtf(k_k + DeltaRuleParams::kEps);
#pragma unroll
  for (int j = 0; j < kOwn; ++j) {
    staged.q[i][j * kBlockQuads + part] = times<float>(q[j], q_factor);
    staged.k[i][j * kBlockQuads + part] = times<float>(k[j], k_factor);
  }
  if (part == 0) staged.q_dot_k[i] = q_k * q_factor * k_factor;
}

// A thread's rows of the state. They come in runs of four, as it reads a key.
template <int kKeyQuads>
struct OwnState {
  static constexpr int kRuns = kKeyQuads / kColumnLanes;
  Quad<float> rows[kRuns][kQuad];

  __device__ __forceinline__ static int key_quad(int run) {
    return run * kColumnLanes + threadIdx.x % kColumnLanes;
  }

  // Calls `body(quad, stored row)` for each row that exists.
  template <class Body>
  __device__ __forceinline__ void for_each_row(const Matrix<float>& stored, Body body) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int n = 0; n < kQuad; ++n) {
        const int row = key_quad(run) * kQuad + n;
        if (row < stored.rows) body(rows[run][n], stored[row]);
      }
    }
  }

  // The output comes from the old state and the change, so one round of shuffles serves both.
  __device__ __forceinline__ void advance(DeltaStage<kKeyQuads>& staged, int i) {
    const int quad = threadIdx.x / kColumnLanes;
    Quad<float> k[kRuns];
    Totals<2 * kQuad> held{};  // under the key, and then under the query
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const Quad<float> q = staged.q[i][key_quad(run)];
      k[run] = staged.k[i][key_quad(run)];
#pragma unroll
      for (int at = 0; at < kQuad * kQuad; ++at) {
        const int n = at / kQuad, col = at % kQuad;
        held.values[col] = fmaf(rows[run][n][col], k[run][n], held.values[col]);
        held.values[kQuad + col] = fmaf(rows[run][n][col], q[n], held.values[kQuad + col]);
      }
    }
    held = warp_reduce(held, Sum{}, kColumnLanes);

    const float decay = staged.decay[i];
    const Quad<float> v = staged.v[i][quad];
    Quad<float> out;
#pragma unroll
    for (int col = 0; col < kQuad; ++col) {
      const float change = fmaf(-decay, held.values[col], v[col]) * staged.strength[i];
      out.values[col] = fmaf(staged.q_dot_k[i], change, decay * held.values[kQuad + col]);
#pragma unroll
      for (int at = 0; at < kRuns * kQuad; ++at) {
        float& value = rows[at / kQuad][at % kQuad].values[col];
        value = fmaf(k[at / kQuad][at % kQuad], change, value * decay);
      }
    }
    if (threadIdx.x % kColumnLanes == 0) staged.out[i][quad] = out;
  }
};

// Long keys, and rows that are read an element at a time, need more than 128 registers.
template <class T, int kKeyQuads, bool kWhole>
__global__ void __launch_bounds__(kThreads, kWhole&& kKeyQuads <= 32 ? 4 : 2)
    delta_rule_kernel(FD_PARAMS DeltaRuleParams params) {
  const Columns columns = Columns::of_block(params);
  const Span span = params.sequences.span(columns.span);
  const int own_token = threadIdx.x / kBlockQuads, part = threadIdx.x % kBlockQuads;
  const auto write_output = [&](int64_t token, const Quad<T>& quad) {
    store_quad<kWhole>(params.out[token][columns.head].as<T>(), columns.first + part * kQuad, quad);
  };
  if (!span.is_live()) {
    for (int64_t token = span.begin + own_token; token < span.end; token += kStagedTokens)
      write_output(token, {});
    return;
  }

  const Matrix<float> stored = params.state[span.slot][columns.head].as<float>();
  const int64_t col = columns.first + threadIdx.x / kColumnLanes * kQuad;
  OwnState<kKeyQuads> state{};
  if (span.past > 0) {
    state.for_each_row(
        stored, [&](Quad<float>& quad, Vector<float> row) { quad = load_quad<kWhole>(row, col); });
  }
  auto& staged = shared<DeltaStage<kKeyQuads>>();
  for (int64_t first = span.begin; first < span.end; first += kStagedTokens) {
    const int count = static_cast<int>(lesser<int64_t>(kStagedTokens, span.end - first));
    stage<T, kWhole>(params, columns, first, count, staged);
    __syncthreads();
    for (int i = 0; i < count; ++i) state.advance(staged, i);
    __syncthreads();
    if (own_token < count)
      write_output(first + own_token, times<T>(staged.out[own_token][part], 1));
  }
  state.for_each_row(
      stored, [&](Quad<float>& quad, Vector<float> row) { store_quad<kWhole>(row, col, quad); });
}

template <class T, int kKeySize>
void launch_for_keys(const DeltaRuleParams& params, Gpu& gpu) {
  constexpr int kKeyQuads = kKeySize / kQuad;
  const bool whole = has_whole_quads(params.q) && has_whole_quads(params.k) &&
                     has_whole_quads(params.v) && has_whole_quads(params.state) &&
                     has_whole_quads(params.out);
  const int64_t blocks = params.sequences.num_spans() * params.heads() * Columns::tiles(params);
  launch(whole ? delta_rule_kernel<T, kKeyQuads, true> : delta_rule_kernel<T, kKeyQuads, false>,
         {blocks, kThreads}, gpu, params);
}

}  // namespace

void run_cuda(const DeltaRuleParams& params, Gpu& gpu) {
  constexpr int kMost = DeltaRuleParams::kMostKeySize;
  with_float_type(params.q.dtype, [&]<class T>(T) {
    params.key_size() <= kMost / 2 ? launch_for_keys<T, kMost / 2>(params, gpu)
                                   : launch_for_keys<T, kMost>(params, gpu);
  });
}

}  // namespace fd
