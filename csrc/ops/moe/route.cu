// A block of one warp takes a token, and finds its experts one after another.
#include "cuda/math.cuh"
#include "cuda/reduce.cuh"
#include "ops/moe/route.h"

namespace fd {
namespace {

// A lane writes only its own entries of these, and reads the others' after a barrier.
struct Candidates {
  uint64_t merits[RouteParams::kMostExperts];
  float shares[RouteParams::kMostExperts];
  int chosen[RouteParams::kMostExperts];
};

__global__ void __launch_bounds__(kWarpSize) moe_route_kernel(FD_PARAMS RouteParams params) {
  auto& [merits, shares, chosen] = shared<Candidates>();
  const AnyVector scores = params.scores[blockIdx.x];
  const int count = scores.size, top_k = params.experts.cols;
  float peak = -kInfinity, sum = 0;
  for (int e = lane_idx(); e < count; e += kWarpSize) peak = fmaxf(peak, scores.real(e));
  peak = warp_reduce(peak, Max{});
  for (int e = lane_idx(); e < count; e += kWarpSize) {
    const float score = scores.real(e);
    sum += shares[e] = params.sigmoid ? 1 / (1 + fast_exp(-score)) : fast_exp(score - peak);
  }
  const float whole = params.sigmoid ? 1 : warp_reduce(sum, Sum{});
  for (int e = lane_idx(); e < count; e += kWarpSize)
    merits[e] = params.merit(e, scores.real(e), shares[e] /= whole);
  __syncthreads();

  float total = 0;
  uint64_t last = UINT64_MAX;
  for (int i = 0; i < top_k; ++i) {
    uint64_t best = 0;
    for (int e = lane_idx(); e < count; e += kWarpSize) {
      if (merits[e] < last) best = greater(best, merits[e]);
    }
    last = warp_reduce(best, Max{});
    total += shares[params.expert_of(last)];
    if (i % kWarpSize == lane_idx()) chosen[i] = params.expert_of(last);
  }
  for (int i = lane_idx(); i < top_k; i += kWarpSize) {
    params.experts[blockIdx.x].set(i, chosen[i]);
    params.weights[blockIdx.x].set(i, shares[chosen[i]] / params.divisor(total));
  }
}

}  // namespace

void run_cuda(const RouteParams& params, Gpu& gpu) {
  launch(moe_route_kernel, {params.scores.rows, kWarpSize}, gpu, params);
}

}  // namespace fd
