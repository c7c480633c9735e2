#include "cpu/threads.h"
#include "ops/layers/activate.h"
#include "ops/layers/cpu_biased.h"

namespace fd {

template <>
void run_simd<kIsa>(const ActivateParams& params) {
  const auto exp = [](Floats x) { return exp_lanes(x); };
  const int64_t bytes = 3 * params.out.cols * sizeof(float);
  parallel_for(params.out.rows, bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const BiasedRow x = params.input(row), linear = params.linear(row);
      const AnyVector out = params.out[row];
      for (int64_t at = 0; at < out.size; at += kLanes) {
        const Floats value = activated(params.activation, load_floats(x, at), exp);
        store_floats(out, at, params.gated ? value * load_floats(linear, at) : value);
      }
    }
  });
}

}  // namespace fd
