#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/layers/gate.h"

namespace fd {

template <>
void run_simd<kIsa>(const GateParams& params) {
  const auto exp = [](Floats x) { return exp_lanes(x); };
  const int64_t width = params.out.cols;
  parallel_for(params.out.rows, 3 * width * sizeof(float), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const AnyVector x = params.x[row], by = params.by[row], out = params.out[row];
      for (int64_t at = 0; at < width; at += kLanes) {
        const Floats gates = by.stride == 0 ? splat(by.real(0)) : load_floats(by, at);
        store_floats(out, at, params.gated(load_floats(x, at), gates, exp));
      }
    }
  });
}

}  // namespace fd
