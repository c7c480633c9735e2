// Each expert's tokens go through `linear` and `activate` together, so its weights are read once. A
// token adds its experts in the order of their numbers, which no other token changes.
#include <vector>

#include "cpu/simd_math.h"
#include "ops/moe/experts.h"
#include "ops/quantized/product.h"

namespace fd {
namespace {

constexpr int64_t kMostRows = 192;  // which `linear` takes in one pass

void multiply(const AnyMatrix& x, const ExpertWeights& weights, int expert, const AnyMatrix& out) {
  if (weights.quantized.words)
    return run_simd<kIsa>(QuantizedLinearParams{x, weights.quantized.of_stack(expert), out});
  LinearParams params{.x = x, .out = out};
  if (weights.panels.data) {
    params.panels = weights.panels[expert];
  } else {
    params.matrix = transposed(weights.plain[expert]);
  }
  run_simd<kIsa>(params);
}

void copy_row(const AnyVector& from, const AnyVector& to) {
  for (int64_t at = 0; at < to.size; at += kLanes) store_floats(to, at, load_floats(from, at));
}

void add_expert(const ExpertsParams& params, int expert, const int* pairs, int64_t count,
                const AnyMatrix& sums) {
  const int64_t size = params.x.cols, width = params.width;
  thread_local std::vector<float> memory;
  memory.resize(greater<size_t>(memory.size(), count * (size + 3 * width)));
  const AnyMatrix rows = float_matrix(memory.data(), count, size);
  const AnyMatrix wide = float_matrix(memory.data() + count * size, count, 2 * width);
  const AnyMatrix hidden = float_matrix(memory.data() + count * (size + 2 * width), count, width);

  for (int64_t i = 0; i < count; ++i) copy_row(params.x[pairs[i] / params.top_k()], rows[i]);
  multiply(rows, params.gate_up, expert, wide);
  run_simd<kIsa>(ActivateParams{{wide}, params.activation, true, hidden});
  multiply(hidden, params.down, expert, rows);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t token = pairs[i] / params.top_k();
    const float weight = params.weights[token].real(pairs[i] % params.top_k());
    for (int64_t at = 0; at < size; at += kLanes) {
      store_floats(sums[token], at,
                   load_floats(sums[token], at) + weight * load_floats(rows[i], at));
    }
  }
}

}  // namespace

template <>
void run_simd<kIsa>(const ExpertsParams& params) {
  const int64_t tokens = params.x.rows;
  std::vector<std::vector<int>> pairs_of(params.num_experts);
  for (int pair = 0; pair < params.num_pairs(); ++pair) {
    const int expert = params.expert_of(pair / params.top_k(), pair % params.top_k());
    if (expert >= 0) pairs_of[expert].push_back(pair);
  }
  std::vector<float> memory(tokens * params.x.cols);
  const AnyMatrix sums = float_matrix(memory.data(), tokens, params.x.cols);
  for (int64_t token = 0; params.addend.data && token < tokens; ++token)
    copy_row(params.addend[token], sums[token]);
  for (int expert = 0; expert < params.num_experts; ++expert) {
    const int64_t count = pairs_of[expert].size();
    for (int64_t first = 0; first < count; first += kMostRows)
      add_expert(params, expert, &pairs_of[expert][first], lesser(count - first, kMostRows), sums);
  }
  for (int64_t token = 0; token < tokens; ++token) copy_row(sums[token], params.out[token]);
}

}  // namespace fd
