// rotate: rotary positions, in place. Channel i of a head pairs with channel i + D / 2.
#pragma once

#include "core/views.h"
#include "cpu/runtime.h"
#include "cuda/runtime.h"

namespace fd {

struct RotateParams {
  AnyArray<3> x;       // [T, H, D], cut to the heads that turn
  AnyMatrix cos, sin;  // float32 [T, D / 2]

  struct Head {
    AnyVector first, second, cos, sin;
  };

  FD_SHARED int64_t num_heads() const { return x.sizes[0] * x.sizes[1]; }
  FD_SHARED int64_t pairs_per_head() const { return cos.cols; }

  FD_SHARED Head head(int64_t index) const {
    const int64_t token = index / x.sizes[1], half = pairs_per_head();
    const AnyVector channels = x[token][index % x.sizes[1]];
    return {channels.slice(0, half), channels.slice(half, half), cos[token], sin[token]};
  }
};

template <Isa>
void run_simd(const RotateParams& params);
void run_cuda(const RotateParams& params, Gpu& gpu);

}  // namespace fd
