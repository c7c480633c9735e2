#include <algorithm>

#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/moe/route.h"

namespace fd {
namespace {

void route(const RouteParams& params, int64_t token) {
  constexpr int kMost = RouteParams::kMostExperts;
  const int count = params.scores.cols, top_k = params.experts.cols;
  float scores[kMost], shares[kMost];
  for (int at = 0; at < count; at += kLanes)
    store_lanes(scores + at, load_floats(params.scores[token], at));
  const float peak = *std::max_element(scores, scores + count);
  for (int at = 0; at < count; at += kLanes) {
    const Floats score = load_lanes<Floats>(scores + at);
    store_lanes(shares + at,
                params.sigmoid ? 1 / (1 + exp_lanes(-score)) : exp_lanes(score - peak));
  }
  // One by one, so that the width of a vector changes no bit.
  double sum = 0;
  for (int expert = 0; expert < count; ++expert) sum += shares[expert];
  const float whole = params.sigmoid ? 1 : sum;

  uint64_t merits[kMost];
  for (int expert = 0; expert < count; ++expert)
    merits[expert] = params.merit(expert, scores[expert], shares[expert] /= whole);
  std::partial_sort(merits, merits + top_k, merits + count, [](auto a, auto b) { return a > b; });
  float total = 0;
  for (int i = 0; i < top_k; ++i) total += shares[params.expert_of(merits[i])];
  for (int i = 0; i < top_k; ++i) {
    const int expert = params.expert_of(merits[i]);
    params.experts[token].set(i, expert);
    params.weights[token].set(i, shares[expert] / params.divisor(total));
  }
}

}  // namespace

template <>
void run_simd<kIsa>(const RouteParams& params) {
  parallel_for(params.scores.rows, 64 * params.scores.cols, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) route(params, token);
  });
}

}  // namespace fd
