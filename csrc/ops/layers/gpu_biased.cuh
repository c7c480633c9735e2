#pragma once

#include "cuda/quad.cuh"
#include "ops/layers/biased.h"

namespace fd {

inline bool has_whole_quads(const AnyVector& vector) {
  return has_whole_quads(AnyArray<1>{vector.data, vector.dtype, {vector.size}, {vector.stride}});
}

inline bool has_whole_quads(const Biased& x) {
  return has_whole_quads(x.values) && has_whole_quads(x.bias);
}

template <class T, bool kWhole>
__device__ __forceinline__ Quad<float> load_biased(const BiasedRow& row, int64_t at) {
  const Quad<T> values = load_quad<kWhole>(row.values.as<T>(), at);
  const Quad<T> bias = load_quad<kWhole>(row.bias.as<T>(), at);
  Quad<float> sum;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) sum.values[i] = values[i] + bias[i];
  return sum;
}

}  // namespace fd
