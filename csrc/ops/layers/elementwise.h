// The steps between a model's larger ops, so that it needs no arithmetic from a framework.
#pragma once

#include <cmath>

#include "core/views.h"

namespace fd {

// add_bias: x + bias, in the dtype of `out`.
struct AddBiasParams {
  AnyMatrix x;
  AnyVector bias;  // may be absent
  AnyMatrix out;

  FD_SHARED int64_t num_items() const { return x.rows * x.cols; }

  FD_SHARED void process(int64_t item) const {
    const int64_t row = item / x.cols, col = item - row * x.cols;
    const float value = x[row].real(col);
    out[row].set_real(col, bias.data ? value + bias.real(col) : value);
  }
};

// decay_rates: a mixer's A, which checkpoints store as log(-A). In float64, so that every device's
// exponential rounds to the same float32.
struct DecayRatesParams {
  AnyVector logs;
  Vector<float> out;

  FD_SHARED int64_t num_items() const { return out.size; }

  FD_SHARED void process(int64_t item) const {
    out.set(item, static_cast<float>(-exp(static_cast<double>(logs.real(item)))));
  }
};

}  // namespace fd
