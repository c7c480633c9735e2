// What the CUDA kernels of attention have in common.
//
// A token's keys fall into shares that depend only on their positions. In a large batch one block
// does all of them. A small batch would leave the card idle, so the shares go to several blocks,
// and a second launch merges them. Both add the same numbers in the same order, and give the same
// bits.
#pragma once

#include "cuda/math.cuh"
#include "ops/attention/attention.h"

namespace fd {

// Segments of keys are dealt out to shares in turn.
inline constexpr int kSegment = 128, kShares = 32;

FD_SHARED int count_shares(int64_t keys) {
  return static_cast<int>(lesser<int64_t>(ceil_div(keys, kSegment), kShares));
}

// Some columns of a weighted sum of values. Weights are relative to `peak`, the greatest score.
template <int kCols>
struct Softmax {
  float peak = kLowestScore, total = 0;
  float sums[kCols] = {};

  // Takes `higher` as the peak, if it is.
  __device__ __forceinline__ void raise(float higher) {
    higher = fmaxf(peak, higher);
    const float keep = fast_exp(peak - higher);
    peak = higher;
    total *= keep;
#pragma unroll
    for (float& sum : sums) sum *= keep;
  }

  // Adds keys whose peak is not above this one.
  template <class SumAt>
  __device__ __forceinline__ void add(float their_peak, float their_total, SumAt sum_at) {
    const float weight = fast_exp(their_peak - peak);
    total = fmaf(weight, their_total, total);
#pragma unroll
    for (int i = 0; i < kCols; ++i) sums[i] = fmaf(weight, sum_at(i), sums[i]);
  }

  __device__ __forceinline__ void merge(const Softmax& other) {
    raise(other.peak);
    add(other.peak, other.total, [&](int i) { return other.sums[i]; });
  }
};

struct SplitAttention : AttentionParams {
  unsigned splits = 1;  // the blocks over which a token's shares are spread
  int most_shares;      // that a token can have
  float* partials;      // for each token, query head and share: the peak, the total and the sums

  void split(int64_t wanted, Gpu& gpu) {
    most_shares = count_shares(sequences.capacity);
    splits = greater<int64_t>(lesser<int64_t>(wanted, most_shares), 1);
    if (splits == 1) return;
    partials = gpu.scratch<float>(tokens() * query_heads() * most_shares * (head_size() + 2));
  }

  __device__ __forceinline__ float* partial(int64_t token, int head, int share) const {
    return partials + ((token * query_heads() + head) * most_shares + share) * (head_size() + 2);
  }
};

// Writes the output from the partials, if the work was split.
void merge_shares(const SplitAttention& plan, Gpu& gpu);

// Returns false, and does nothing, for a call that is the plain kernel's.
bool attend_on_tensor_cores(const AttentionParams& params, Gpu& gpu);

}  // namespace fd
