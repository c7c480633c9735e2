// One launch appends, and a second attends with a block for each token and query head. In it, teams
// of 8 lanes take the keys in turn, each with a running softmax, and merge at the end.
#include "core/row_copy.h"
#include "cuda/math.cuh"
#include "cuda/quad.cuh"
#include "cuda/reduce.cuh"
#include "ops/attention/attention.h"

namespace fd {
namespace {

constexpr int kThreads = 128, kTeamLanes = 8, kTeams = kThreads / kTeamLanes;
constexpr int kTeamCols = kTeamLanes * kQuad;

// A block for each token, and a warp for each head in turn.
__global__ void __launch_bounds__(kThreads) append_kernel(FD_PARAMS AttentionParams params) {
  const int64_t token = blockIdx.x;
  const Span span = params.sequences.span_of(token);
  if (!span.is_live()) return;
  const int64_t position = span.position_of(token);
  for (int64_t head = warp_idx(); head < params.kv_heads(); head += num_warps()) {
    const RowCopy key{params.k[token][head], params.key_cache[span.slot][head][position]};
    const RowCopy value{params.v[token][head], params.value_cache[span.slot][head][position]};
    for (int col = lane_idx(); col < params.head_size(); col += kWarpSize) {
      key.copy_element(col);
      value.copy_element(col);
    }
  }
}

// Each team's softmax. Its weights are relative to `peak`, the greatest score that it met.
template <int kQuads>
struct Partials {
  Quad<float> sum[kTeams][kQuads * kTeamLanes];
  float peak[kTeams], total[kTeams];

  __device__ __forceinline__ float merged(int col) const {
    float top = kLowestScore, numerator = 0, denominator = 0;
    for (int team = 0; team < kTeams; ++team) top = fmaxf(top, peak[team]);
    for (int team = 0; team < kTeams; ++team) {
      const float keep = fast_exp(peak[team] - top);
      numerator = fmaf(keep, sum[team][col / kQuad][col % kQuad], numerator);
      denominator = fmaf(keep, total[team], denominator);
    }
    return numerator / denominator;
  }
};

template <class T, int kQuads, bool kWhole>
__global__ void __launch_bounds__(kThreads) attend_kernel(FD_PARAMS AttentionParams params) {
  const unsigned heads = params.query_heads();
  const unsigned token = blockIdx.x / heads, head = blockIdx.x % heads;
  const Span span = params.sequences.span_of(token);
  const Vector<T> out = params.out[token][head].as<T>();
  if (!span.is_live()) {
    for (int col = threadIdx.x; col < out.size; col += kThreads) out.set(col, T{});
    return;
  }
  const unsigned kv_head = head / (heads / static_cast<unsigned>(params.kv_heads()));
  const Matrix<T> keys = params.key_cache[span.slot][kv_head].as<T>();
  const Matrix<T> values = params.value_cache[span.slot][kv_head].as<T>();
  const int64_t length = span.position_of(token) + 1;
  const int team = threadIdx.x / kTeamLanes, member = threadIdx.x % kTeamLanes;
  const auto col_of = [&](int part) { return part * kTeamCols + member * kQuad; };

  Quad<T> query[kQuads];
#pragma unroll
  for (int part = 0; part < kQuads; ++part) {
    query[part] = load_quad<false>(params.q[token][head].as<T>(), col_of(part));
  }
  Quad<float> sum[kQuads] = {};
  float peak = kLowestScore, total = 0;
  // Every team makes every round, since a shuffle needs the whole warp.
  for (int64_t position = team; position - team < length; position += kTeams) {
    Quad<T> key[kQuads] = {}, value[kQuads] = {};
    if (position < length) {
#pragma unroll
      for (int part = 0; part < kQuads; ++part) {
        key[part] = load_quad<kWhole>(keys[position], col_of(part));
        value[part] = load_quad<kWhole>(values[position], col_of(part));
      }
    }
    float product = 0;
#pragma unroll
    for (int part = 0; part < kQuads; ++part) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) product = fmaf(query[part][i], key[part][i], product);
    }
    product = warp_reduce(product, Sum{}, kTeamLanes);
    const float score = position < length ? product * params.scale : -kInfinity;

    const float old_peak = peak;
    peak = fmaxf(peak, score);
    const float keep = fast_exp(old_peak - peak), weight = fast_exp(score - peak);
    total = fmaf(total, keep, weight);
#pragma unroll
    for (int part = 0; part < kQuads; ++part) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        sum[part].values[i] = fmaf(sum[part][i], keep, weight * value[part][i]);
      }
    }
  }

  auto& partials = shared<Partials<kQuads>>();
#pragma unroll
  for (int part = 0; part < kQuads; ++part) partials.sum[team][col_of(part) / kQuad] = sum[part];
  if (member == 0) {
    partials.peak[team] = peak;
    partials.total[team] = total;
  }
  __syncthreads();
  for (int col = threadIdx.x; col < out.size; col += kThreads) {
    out.set(col, from_float<T>(partials.merged(col)));
  }
}

template <class T>
auto choose_kernel(const AttentionParams& params) {
  constexpr int kMostQuads = AttentionParams::kMostHeadSize / kTeamCols;
  if (!has_whole_quads(params.key_cache) || !has_whole_quads(params.value_cache)) {
    return attend_kernel<T, kMostQuads, false>;
  }
  if (params.head_size() <= 2 * kTeamCols) return attend_kernel<T, 2, true>;
  if (params.head_size() <= 4 * kTeamCols) return attend_kernel<T, 4, true>;
  return attend_kernel<T, kMostQuads, true>;
}

}  // namespace

void run_cuda(const AttentionParams& params, Gpu& gpu) {
  const int64_t blocks = params.tokens() * params.query_heads();
  launch(append_kernel, {params.tokens(), kThreads}, gpu, params);
  with_float_type(params.q.dtype, [&]<class T>(T) {
    launch(choose_kernel<T>(params), {blocks, kThreads}, gpu, params);
  });
}

}  // namespace fd
