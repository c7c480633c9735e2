// The plain kernel, in which a share has a block of its own if the work is split, and the merge.
#include "core/row_copy.h"
#include "ops/attention/attender.cuh"

namespace fd {
namespace {

struct AttentionLaunch : SplitAttention {
  int team_lanes;
  unsigned groups;  // of query heads, for each head of keys
};

__device__ __forceinline__ void append(const AttentionParams& params, const Span& span,
                                       int64_t token, int head) {
  const Place place = params.place_of(span, span.position_of(token));
  const RowCopy key{params.k[token][head], params.row_at(params.key_cache, place, head)};
  const RowCopy value{params.v[token][head], params.row_at(params.value_cache, place, head)};
#pragma unroll 1
  for (int col = threadIdx.x; col < params.head_size(); col += kThreads) {
    key.copy_element(col);
    value.copy_element(col);
  }
  if (head == 0) params.check_pages(span, token, threadIdx.x, kThreads);
}

template <class T, int kHeads, bool kWhole>
__global__ void __launch_bounds__(kThreads, kHeads == 1 ? 3 : 2)
    attention_kernel(FD_PARAMS AttentionLaunch params) {
  using Block = Attender<T, kHeads, kWhole>;
  const unsigned kv_heads = params.kv_heads(),
                 heads_per_kv = unsigned(params.query_heads()) / kv_heads;
  const int split = blockIdx.x % params.splits;
  const unsigned work = blockIdx.x / params.splits;
  const unsigned group = work % params.groups, kv_head = work / params.groups % kv_heads;
  const unsigned token = work / params.groups / kv_heads;
  const int first_head = kv_head * heads_per_kv + group * kHeads;
  const int heads = lesser<int>(heads_per_kv - group * kHeads, kHeads);

  const Span span = params.sequences.span_of(token);
  const int64_t length = span.is_live() ? span.position_of(token) + 1 : 0;
  const bool is_split = params.splits > 1;
  if (is_split && split >= count_shares(length)) return;

  typename Block::Merged result;
  if (span.is_live()) {
    const Block block(params, span, kv_head, params.team_lanes);
    block.load_queries(token, first_head, heads);
    const int end = is_split ? split + 1 : count_shares(length);
#pragma unroll 1
    for (int share = split; share < end; ++share)
      result.merge(block.attend_to_share(share, length));
    if (split == 0 && group == 0) append(params, span, token, kv_head);
  }

  const int head = first_head + threadIdx.x / Block::kMergers,
            first_col = threadIdx.x % Block::kMergers;
  if (head >= first_head + heads) return;
  float* const partial = is_split ? params.partial(token, head, split) : nullptr;
  if (is_split && first_col < 2)
    store(partial + first_col, first_col == 0 ? result.peak : result.total);
#pragma unroll
  for (int i = 0; i * Block::kMergers < params.kMostHeadSize; ++i) {
    const int col = first_col + i * Block::kMergers;
    if (col >= params.head_size()) break;
    if (is_split) {
      store(partial + 2 + col, result.sums[i]);
    } else {
      const float value = span.is_live() ? result.sums[i] / result.total : 0;
      params.out[token][head].as<T>().set(col, from_float<T>(value));
    }
  }
}

// A block for each token and query head, and a thread for each column.
__global__ void __launch_bounds__(AttentionParams::kMostHeadSize)
    merge_attention_kernel(FD_PARAMS SplitAttention params) {
  constexpr int kSharesInFlight = 16;
  const unsigned heads = params.query_heads(), token = blockIdx.x / heads,
                 head = blockIdx.x % heads;
  const int col = threadIdx.x;
  if (col >= params.head_size()) return;
  const Span span = params.sequences.span_of(token);
  const int shares = span.is_live() ? count_shares(span.position_of(token) + 1) : 0;
  Softmax<1> result;
  for (int first = 0; first < shares; first += kSharesInFlight) {
    Softmax<1> loaded[kSharesInFlight];
#pragma unroll
    for (int i = 0; i < kSharesInFlight; ++i) {
      const float* partial = params.partial(token, head, lesser(first + i, shares - 1));
      loaded[i] = {load(partial), load(partial + 1), {load(partial + 2 + col)}};
    }
#pragma unroll
    for (int i = 0; i < kSharesInFlight; ++i) {
      if (first + i < shares) result.merge(loaded[i]);
    }
  }
  params.out[token][head].set_real(col, shares > 0 ? result.sums[0] / result.total : 0);
}

struct Kernel {
  void (*function)(AttentionLaunch);
  int heads;
};

template <class T>
Kernel choose_kernel(const AttentionParams& params) {
  const bool is_whole = has_whole_quads(params.key_cache) && has_whole_quads(params.value_cache) &&
                        has_whole_quads(params.k) && has_whole_quads(params.v);
  if (!is_whole) return {attention_kernel<T, 1, false>, 1};
  if (params.heads_per_kv() == 1) return {attention_kernel<T, 1, true>, 1};
  if (params.heads_per_kv() <= 4) return {attention_kernel<T, 4, true>, 4};
  return {attention_kernel<T, 8, true>, 8};
}

}  // namespace

void merge_shares(const SplitAttention& plan, Gpu& gpu) {
  if (plan.splits == 1) return;
  const int threads = ceil_div(plan.head_size(), kWarpSize) * kWarpSize;
  launch(merge_attention_kernel, {plan.tokens() * plan.query_heads(), threads}, gpu, plan);
}

void run_cuda(const AttentionParams& params, Gpu& gpu) {
  if (attend_on_tensor_cores(params, gpu)) return;
  constexpr int kBlocksThatFillAMultiprocessor = 4;
  const Kernel kernel =
      with_float_type(params.q.dtype, [&]<class T>(T) { return choose_kernel<T>(params); });
  AttentionLaunch plan{{params}, kFewestLanes};
  while (plan.team_lanes * kLaneCols < params.head_size()) plan.team_lanes *= 2;
  plan.groups = ceil_div(params.heads_per_kv(), kernel.heads);

  const int64_t blocks = params.tokens() * params.kv_heads() * plan.groups;
  if (blocks < kBlocksThatFillAMultiprocessor * gpu.limits().multiprocessors) {
    plan.split(kShares, gpu);
  }
  launch(kernel.function, {blocks * plan.splits, kThreads}, gpu, plan);
  merge_shares(plan, gpu);
}

}  // namespace fd
