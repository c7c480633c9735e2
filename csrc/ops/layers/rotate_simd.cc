#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/layers/rotate.h"

namespace fd {

template <>
void run_simd<kIsa>(const RotateParams& params) {
  const int64_t pairs = params.pairs_per_head();
  parallel_for(params.num_heads(), 4 * pairs * sizeof(float), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const RotateParams::Head head = params.head(index);
      for (int64_t at = 0; at < pairs; at += kLanes) {
        const Floats first = load_floats(head.first, at), second = load_floats(head.second, at);
        const Floats cos = load_floats(head.cos, at), sin = load_floats(head.sin, at);
        store_floats(head.first, at, first * cos - second * sin);
        store_floats(head.second, at, second * cos + first * sin);
      }
    }
  });
}

}  // namespace fd
