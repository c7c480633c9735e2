#include <cmath>

#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/mamba/norm.h"

namespace fd {
namespace {

void normalise(const NormParams::Group group, float eps, Floats* gated) {
  const int64_t size = group.x.size;
  const RowSum squares = RowSum::over(vectors_for(size), [&](int64_t i, Floats& sum) {
    Floats x = load_floats(group.x, i * kLanes);
    if (group.gate.data) x *= silu_lanes(load_floats(group.gate, i * kLanes));
    sum = multiply_add(x, x, sum);
    gated[i] = x;
  });
  const float scale = 1 / std::sqrt(squares.total() / size + eps);
  for (int64_t at = 0; at < size; at += kLanes) {
    store_floats(group.out, at, gated[at / kLanes] * scale * load_floats(group.weight, at));
  }
}

}  // namespace

template <>
void run_simd<kIsa>(const NormParams& params) {
  const int64_t bytes = 3 * params.group_size * sizeof(float);
  parallel_for(params.num_groups(), bytes, [&](int64_t begin, int64_t end) {
    const auto gated = scratch_vectors(vectors_for(params.group_size));
    for (int64_t i = begin; i < end; ++i) normalise(params.group(i), params.eps, gated.get());
  });
}

}  // namespace fd
