// decay_rates: a mixer's A, which checkpoints store as log(-A). In float64, so that every device's
// exponential rounds to the same float32.
#pragma once

#include <cmath>

#include "core/views.h"

namespace fd {

struct DecayRatesParams {
  AnyVector logs;
  Vector<float> out;

  FD_SHARED int64_t num_items() const { return out.size; }

  FD_SHARED void process(int64_t item) const {
    out.set(item, static_cast<float>(-exp(static_cast<double>(logs.real(item)))));
  }
};

}  // namespace fd
