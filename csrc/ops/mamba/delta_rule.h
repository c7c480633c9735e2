// gated_delta_rule: the recurrence of Gated DeltaNet. Each column of a head's state evolves on its
// own, so kernels spread columns over lanes and walk the tokens in order.
#pragma once

#include "core/sequences.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

struct DeltaRuleParams {
  static constexpr int kMostKeySize = 256;
  static constexpr float kEps = 1e-6f;  // added to the squared length of a query or a key

  AnyArray<3> q, k, v;
  AnyMatrix dt, beta;
  AnyVector a, dt_bias;
  AnyArray<4> state;
  Sequences sequences;
  float scale;  // the length that a query is given
  AnyArray<3> out;

  FD_SHARED int64_t key_heads() const { return k.sizes[1]; }
  FD_SHARED int key_size() const { return static_cast<int>(k.sizes[2]); }
  FD_SHARED int64_t heads() const { return v.sizes[1]; }
  FD_SHARED int64_t value_size() const { return v.sizes[2]; }
};

template <Isa>
void run_simd(const DeltaRuleParams& params);
void run_cuda(const DeltaRuleParams& params, Gpu& gpu);

}  // namespace fd
