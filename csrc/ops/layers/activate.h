// activate: an MLP's activation, and its gate if it has one.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/layers/biased.h"

namespace fd {

// In the order of ACTIVATIONS in fastdeploy/ops/gpu/for_layers.py.
enum class Activation { kGelu, kGeluTanh, kSilu, kRelu, kSquaredRelu, kCount };

struct ActivateParams {
  Biased x;
  Activation activation;
  bool gated;
  AnyMatrix out;

  FD_SHARED BiasedRow input(int64_t row) const { return x[row].slice(0, out.cols); }
  // Multiplies the activation of the input. It is absent without a gate.
  FD_SHARED BiasedRow linear(int64_t row) const {
    return gated ? x[row].slice(out.cols, out.cols) : BiasedRow{};
  }
};

// Real is a float or a vector of them, and `exp` the back end's exponential.
template <class Real, class Exp>
FD_SHARED Real activated(Activation activation, Real x, Exp exp) {
  if (activation == Activation::kSilu) return x / (1 + exp(-x));
  if (activation == Activation::kGeluTanh) {
    // (1 + tanh u) / 2 is the sigmoid of 2u.
    return x / (1 + exp(-1.59576912f * x * (1 + 0.044715f * x * x)));
  }
  if (activation == Activation::kGelu) {
    // The normal distribution's tail, within 1e-7: Abramowitz and Stegun, 26.2.17.
    const Real t = 1 / (1 + 0.2316419f * (x < 0 ? -x : x));
    const Real series =
        t * (0.31938153f +
             t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    const Real tail = 0.39894228f * exp(-0.5f * x * x) * series;
    return x * (x < 0 ? tail : 1 - tail);
  }
  const Real positive = x < 0 ? 0.0f : x;
  return activation == Activation::kRelu ? positive : positive * positive;
}

template <Isa>
void run_simd(const ActivateParams& params);
void run_cuda(const ActivateParams& params, Gpu& gpu);

}  // namespace fd
