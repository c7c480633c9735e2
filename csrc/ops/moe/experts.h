// moe_experts: each token's weighted sum of gated MLPs. A *pair* is a token and one of its choices,
// numbered token by token. Everything between the two products is float32.
#pragma once

#include "core/alarm.h"
#include "ops/layers/activate.h"
#include "ops/quantized/weight.h"

namespace fd {

// A weight for each expert, in one of three forms.
struct ExpertWeights {
  AnyArray<3> plain;          // [experts, outputs, inputs]
  AnyArray<4> panels;         // see linear.h
  QuantizedWeight quantized;  // a stack
};

struct ExpertsParams {
  AnyMatrix x, experts, weights, addend;
  ExpertWeights gate_up, down;
  int64_t num_experts, width;  // of an expert's hidden layer
  Activation activation;
  Alarm bad_expert;
  AnyMatrix out;

  FD_SHARED int64_t top_k() const { return experts.cols; }
  FD_SHARED int64_t num_pairs() const { return x.rows * top_k(); }

  // -1 for a pair that adds nothing.
  FD_SHARED int expert_of(int64_t token, int64_t choice) const {
    const int64_t expert = experts[token].integer(choice);
    return bad_expert.check(-1 <= expert && expert < num_experts) ? expert : -1;
  }
};

inline AnyMatrix float_matrix(float* data, int64_t rows, int64_t cols) {
  return {reinterpret_cast<char*>(data), DType::kFloat32, rows, cols, cols};
}

template <Isa>
void run_simd(const ExpertsParams& params);
void run_cuda(const ExpertsParams& params, Gpu& gpu);

}  // namespace fd
