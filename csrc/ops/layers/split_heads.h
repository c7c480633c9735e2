// split_heads: cuts a fused projection into queries, keys and values, with rotary positions.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/layers/biased.h"

namespace fd {

struct SplitHeadsParams {
  Biased qkv;
  AnyMatrix cos, sin;  // float32 [T, D / 2], or absent
  AnyArray<3> q, k, v;

  // Channel i of the first half pairs with channel i of the second. Without a rotation D may be
  // odd, and the first half is then the longer.
  struct Head {
    BiasedRow first, second;
    AnyVector cos, sin;  // absent for a head that does not turn
    AnyVector first_out, second_out;
  };

  FD_SHARED int64_t head_size() const { return q.sizes[2]; }
  FD_SHARED int64_t half_size() const { return ceil_div(head_size(), 2); }
  FD_SHARED int64_t heads_per_token() const { return q.sizes[1] + 2 * k.sizes[1]; }
  FD_SHARED int64_t num_heads() const { return q.sizes[0] * heads_per_token(); }

  FD_SHARED Head head(int64_t index) const {
    const int64_t token = index / heads_per_token(), number = index % heads_per_token();
    const int64_t key = number - q.sizes[1], value = key - k.sizes[1];
    const int64_t size = head_size(), half = half_size();
    const BiasedRow in = qkv[token].slice(number * size, size);
    const AnyVector out = key < 0 ? q[token][number] : value < 0 ? k[token][key] : v[token][value];
    return {in.slice(0, half),
            in.slice(half, size - half),
            value < 0 ? cos[token] : AnyVector{},
            value < 0 ? sin[token] : AnyVector{},
            out.slice(0, half),
            out.slice(half, size - half)};
  }
};

// Real is a float or a vector of them.
template <class Real>
FD_SHARED void turn(Real& x, Real& y, Real cos, Real sin) {
  const Real new_x = x * cos - y * sin;
  y = y * cos + x * sin;
  x = new_x;
}

template <Isa>
void run_simd(const SplitHeadsParams& params);
void run_cuda(const SplitHeadsParams& params, Gpu& gpu);

}  // namespace fd
