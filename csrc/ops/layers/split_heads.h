// split_heads: cuts a fused projection into queries, keys and values, with rotary positions.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/layers/biased.h"

namespace fd {

struct SplitHeadsParams {
  Biased qkv;
  AnyMatrix cos, sin;  // float32 [T, R / 2] for the R channels that turn, or absent
  bool pairs_neighbours;
  AnyArray<3> q, k, v;

  // A head, or if only its first channels turn, those or the rest. Channel i of `first` pairs with
  // channel i of `second`. Without a rotation the first may be one longer.
  struct Head {
    BiasedRow first, second;
    AnyVector cos, sin;  // absent for channels that do not turn
    AnyVector first_out, second_out;
  };

  FD_SHARED int64_t head_size() const { return q.sizes[2]; }
  FD_SHARED int64_t half_size() const { return ceil_div(head_size(), 2); }
  FD_SHARED int64_t first_part() const { return cos.cols > 0 ? 2 * cos.cols : head_size(); }
  FD_SHARED int part_bits() const { return first_part() < head_size(); }
  FD_SHARED int64_t heads_per_token() const { return q.sizes[1] + 2 * k.sizes[1]; }
  FD_SHARED int64_t num_heads() const { return q.sizes[0] * heads_per_token() << part_bits(); }

  FD_SHARED Head head(int64_t index) const {
    const bool is_rest = index & part_bits();
    index >>= part_bits();
    const int64_t token = index / heads_per_token(), number = index % heads_per_token();
    const int64_t key = number - q.sizes[1], value = key - k.sizes[1];
    const int64_t begin = is_rest ? first_part() : 0;
    const int64_t size = is_rest ? head_size() - begin : first_part(), half = ceil_div(size, 2);
    const bool turns = value < 0 && !is_rest && cos.cols > 0;
    const BiasedRow in = qkv[token].slice(number * head_size() + begin, size);
    const AnyVector out = key < 0 ? q[token][number] : value < 0 ? k[token][key] : v[token][value];
    Head head{in.slice(0, half),
              in.slice(half, size - half),
              turns ? cos[token] : AnyVector{},
              turns ? sin[token] : AnyVector{},
              out.slice(begin, half),
              out.slice(begin + half, size - half)};
    if (turns && pairs_neighbours) {
      head.first = every_second(head.first), head.second = every_second(in.slice(1, half));
    }
    return head;
  }

 private:
  FD_SHARED static BiasedRow every_second(BiasedRow row) {
    row.values.stride *= 2, row.bias.stride *= 2;
    return row;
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
