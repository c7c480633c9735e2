// gate: x times a function of another tensor, which may have just one row or one column.
#pragma once

#include "core/views.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

// In the order of GATES in fastdeploy/ops/gpu/for_layers.py.
enum class Gate { kLinear, kSigmoid, kSilu, kCount };

struct GateParams {
  AnyMatrix x, by;  // of one shape, since `by` repeats with a stride of 0
  Gate function;
  AnyMatrix out;

  // Real is a float or a vector of them, and `exp` the back end's exponential.
  template <class Real, class Exp>
  FD_SHARED Real gated(Real value, Real gate, Exp exp) const {
    if (function == Gate::kLinear) return value * gate;
    return value * ((function == Gate::kSilu ? gate : Real{} + 1) / (1 + exp(-gate)));
  }
};

template <Isa>
void run_simd(const GateParams& params);
void run_cuda(const GateParams& params, Gpu& gpu);

}  // namespace fd
