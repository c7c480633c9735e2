#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/layers/activate.h"

namespace fd {

template <>
void run_simd<kIsa>(const ActivateParams& params) {
  const auto exp = [](Floats x) { return exp_lanes(x); };
  parallel_for(
      params.out.rows, 3 * params.out.cols * sizeof(float), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          const AnyVector x = params.x[row], linear = params.linear[row], out = params.out[row];
          for (int64_t at = 0; at < out.size; at += kLanes) {
            const Floats value = activated(params.activation, load_floats(x, at), exp);
            store_floats(out, at, linear.data ? value * load_floats(linear, at) : value);
          }
        }
      });
}

}  // namespace fd
