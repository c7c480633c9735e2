// rotary_angles: the cosines and sines of each position times each frequency. It has its own series
// so that an angle gives the same bits in any batch, which a library's vector code does not
// promise.
#pragma once

#include "core/views.h"

namespace fd {

struct RotaryParams {
  AnyVector positions;
  Vector<const float> frequencies;
  Matrix<float> cos, sin;

  FD_SHARED int64_t num_items() const { return cos.rows * cos.cols; }

  FD_SHARED void process(int64_t item) const {
    constexpr double kTurn = 6.283185307179586, kRounder = 0x1.8p52;
    const int64_t token = item / cos.cols, pair = item - token * cos.cols;
    // Checkpoints were trained on angles that were rounded to float32.
    const double angle = positions.number(token) * frequencies[pair];
    const double x = angle - (angle * (1 / kTurn) + kRounder - kRounder) * kTurn;
    double cosine = 1, sine = 1;
    FD_UNROLL
    for (int n = 24; n > 0; n -= 2) {
      cosine = 1 - x * x * (1.0 / (n * (n - 1))) * cosine;
      sine = 1 - x * x * (1.0 / (n * (n + 1))) * sine;
    }
    cos[token].set(pair, static_cast<float>(cosine));
    sin[token].set(pair, static_cast<float>(x * sine));
  }
};

}  // namespace fd
