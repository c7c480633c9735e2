#include "cpu/threads.h"
#include "ops/layers/cpu_biased.h"
#include "ops/layers/rescale.h"

namespace fd {

template <>
void run_simd<kIsa>(const RescaleParams& params) {
  const int64_t width = params.out.cols;
  parallel_for(params.out.rows, 2 * width * sizeof(float), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const BiasedRow x = params.x[row];
      const AnyVector addend = params.addend[row], out = params.out[row];
      for (int64_t at = 0; at < width; at += kLanes) {
        const Floats scaled = load_floats(x, at) * params.scale;
        const Floats capped = params.softcap > 0 ? soft_cap_lanes(scaled, params.softcap) : scaled;
        store_floats(out, at, addend.data ? capped + load_floats(addend, at) : capped);
      }
    }
  });
}

}  // namespace fd
