// norm_heads: RMSNorm of some heads of a fused projection, in place.
#pragma once

#include "core/views.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

struct NormHeadsParams {
  AnyMatrix x;
  AnyVector weight;  // of one head
  int64_t first_head, heads_per_token;
  float eps, weight_offset;

  FD_SHARED int64_t num_heads() const { return x.rows * heads_per_token; }

  FD_SHARED AnyVector head(int64_t index) const {
    const int64_t token = index / heads_per_token, number = index % heads_per_token;
    return x[token].slice((first_head + number) * weight.size, weight.size);
  }
};

template <Isa>
void run_simd(const NormHeadsParams& params);
void run_cuda(const NormHeadsParams& params, Gpu& gpu);

}  // namespace fd
