#include <cmath>

#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/layers/norm_heads.h"

namespace fd {

template <>
void run_simd<kIsa>(const NormHeadsParams& params) {
  const int64_t size = params.weight.size;
  parallel_for(params.num_heads(), 3 * size * sizeof(float), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const AnyVector head = params.head(index);
      const RowSum squares = RowSum::over(vectors_for(size), [&](int64_t i, Floats& sum) {
        const Floats values = load_floats(head, i * kLanes);
        sum += values * values;
      });
      const float scale = 1 / std::sqrt(squares.total() / size + params.eps);
      for (int64_t at = 0; at < size; at += kLanes) {
        const Floats weight = load_floats(params.weight, at) + params.weight_offset;
        store_floats(head, at, load_floats(head, at) * scale * weight);
      }
    }
  });
}

}  // namespace fd
