// The norms of looked-up rows, and the rescaling of those that are too long.
#pragma once

#include <cmath>

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/embedding/lookups.h"

namespace fd {

struct NormsParams {
  Lookups lookups;
  AnyMatrix weight;
  float norm_type;
  Vector<float> norms;
};

struct RenormParams {
  Lookups lookups;
  AnyMatrix weight;
  float norm_type, max_norm;
  Vector<const float> norms;  // by position; empty: measure the rows

  // A NaN is not too long, as in PyTorch.
  FD_SHARED bool is_too_long(float norm) const { return norm > max_norm; }
  FD_SHARED float scale_for(float norm) const { return max_norm / (norm + 1e-7f); }
};

// Both take numbers or vectors of lanes.
struct Add {
  static constexpr float kStart = 0;
  template <class T>
  FD_SHARED T operator()(T a, T b) const {
    return a + b;
  }
};

struct MaxOrNan {
  static constexpr float kStart = -kInfinity;
  template <class T>
  FD_SHARED T operator()(T a, T b) const {
    return (a > b) | (a != a) ? a : b;
  }
};

// Long, and seldom needed.
FD_TWIN_CALLED float power(float x, float p) { return powf(x, p); }

// The p-norm of a row, whose `reduce(combine, term)` combines `term(|x|)` over its elements.
template <class Row>
FD_TWIN float norm_of(const Row& row, float p) {
  const auto itself = [](float x) { return x; };
  if (p == 0) return row.reduce(Add{}, [](float x) { return x != 0 ? 1.0f : 0.0f; });
  if (p == 1) return row.reduce(Add{}, itself);
  if (p == 2) {
    const float squares = row.reduce(Add{}, [](float x) { return x * x; });
    if (squares > 0x1p-80f && squares < kInfinity) return sqrtf(squares);
  }
  // Measuring in units of the element that weighs most keeps the powers within float32.
  const float unit =
      p > 0 ? row.reduce(MaxOrNan{}, itself) : -row.reduce(MaxOrNan{}, [](float x) { return -x; });
  if (unit <= 0) return 0;
  if (!(unit < kInfinity) || fabsf(p) == kInfinity) return unit;
  return unit * power(row.reduce(Add{}, [=](float x) { return power(x / unit, p); }), 1 / p);
}

template <Isa>
void run_simd(const NormsParams& params);
template <Isa>
void run_simd(const RenormParams& params);
void run_cuda(const NormsParams& params, Gpu& gpu);
void run_cuda(const RenormParams& params, Gpu& gpu);

}  // namespace fd
