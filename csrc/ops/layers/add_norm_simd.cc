#include <cmath>

#include "cpu/threads.h"
#include "ops/layers/add_norm.h"
#include "ops/layers/cpu_biased.h"

namespace fd {
namespace {

// The mean of `term(at)` over a row. Summing in runs keeps the rounding error of a long row small.
template <class Term>
float mean_over(int64_t size, Term term) {
  constexpr int64_t kRun = 16 * kSumVectors * kLanes;
  double total = 0;
  for (int64_t start = 0; start < size; start += kRun) {
    const auto add = [&](int64_t i, Floats& sum) {
      const int64_t at = start + i * kLanes;
      const int lanes = lesser<int64_t>(size - at, kLanes);
      sum += lane_index() < lanes ? term(at) : 0.0f;
    };
    total += RowSum::over(vectors_for(lesser(kRun, size - start)), add).total();
  }
  return total / size;
}

void add_and_normalise(const AddNormParams& params, int64_t row) {
  const AnyVector residual = params.residual[row], out = params.out[row];
  const BiasedRow update = params.update[row];
  const int64_t size = residual.size;
  for (int64_t at = 0; at < update.values.size; at += kLanes) {
    store_floats(residual, at, load_floats(residual, at) + load_floats(update, at));
  }
  const auto value = [&](int64_t at) { return load_floats(residual, at); };
  const float mean = params.subtracts_mean ? mean_over(size, value) : 0;
  const float variance = mean_over(size, [&](int64_t at) {
    const Floats deviation = value(at) - mean;
    return deviation * deviation;
  });
  const float scale = 1 / std::sqrt(variance + params.eps);
  for (int64_t at = 0; at < size; at += kLanes) {
    const Floats weight = load_floats(params.weight, at) + params.weight_offset;
    const Floats scaled = (value(at) - mean) * scale * weight;
    store_floats(out, at, params.bias.data ? scaled + load_floats(params.bias, at) : scaled);
  }
}

}  // namespace

template <>
void run_simd<kIsa>(const AddNormParams& params) {
  const int64_t bytes = 4 * params.out.cols * sizeof(float);
  parallel_for(params.out.rows, bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) add_and_normalise(params, row);
  });
}

}  // namespace fd
