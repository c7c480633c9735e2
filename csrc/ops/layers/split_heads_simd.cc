#include "cpu/threads.h"
#include "ops/layers/cpu_biased.h"
#include "ops/layers/split_heads.h"

namespace fd {

template <>
void run_simd<kIsa>(const SplitHeadsParams& params) {
  const int64_t bytes = 2 * params.head_size() * sizeof(float);
  parallel_for(params.num_heads(), bytes, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const SplitHeadsParams::Head head = params.head(index);
      for (int64_t at = 0; at < head.first_out.size; at += kLanes) {
        Floats first = load_floats(head.first, at), second = load_floats(head.second, at);
        if (head.cos.data) {
          const Floats cos = load_floats(head.cos, at), sin = load_floats(head.sin, at);
          turn(first, second, cos, sin);
        }
        store_floats(head.first_out, at, first);
        store_floats(head.second_out, at, second);
      }
    }
  });
}

}  // namespace fd
