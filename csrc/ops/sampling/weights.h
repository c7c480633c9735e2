// How a row's values become weights. Each is relative to the best token's, which is 1.
#pragma once

#include "ops/sampling/exact_math.h"
#include "ops/sampling/key.h"

namespace fd {

// Masses are integers, so a sum does not depend on its order, or on how threads and ranks split it.
// The best token has 2^kMassBits, which lets the largest vocabulary fit in 64 bits.
using Mass = uint64_t;
inline constexpr int kMassBits = 63 - kIdBits;

// A token counts as likely down to a weight of 2^-kLikelyBits. Only speed depends on it.
inline constexpr int kLikelyBits = 12;

FD_SHARED Key floor_at(float value) { return greater(last_tie(key_of(value, 0)), kLowestFloor); }

struct LogitWeights {
  float best, scale;

  FD_SHARED LogitWeights(float best, float temperature) : best(best) {
    const double exact = 1.4426950408889634 / temperature;
    scale =
        static_cast<float>(greater<double>(lesser<double>(exact, kLargestFloat), kSmallestNormal));
  }

  template <class Real>
  FD_SHARED Real log_weight(Real value) const {
    return (value - best) * scale;
  }

  template <class Real>
  FD_SHARED Real mass(Real value) const {
    return exact_exp2(log_weight(value), kMassBits);
  }

  FD_SHARED Key likely_floor() const { return floor_at(best - kLikelyBits / scale); }
};

struct ProbabilityWeights {
  float best;

  template <class Real>
  FD_SHARED Real log_weight(Real value) const {
    return exact_log2(greater(value / best, Real{} + kSmallestNormal));
  }

  template <class Real>
  FD_SHARED Real mass(Real value) const {
    return greater(value / best, Real{}) * static_cast<float>(Mass{1} << kMassBits);
  }

  FD_SHARED Key likely_floor() const { return floor_at(best / (1 << kLikelyBits)); }
};

// Sums masses, each rounded to the nearest integer, in two 32-bit halves: vector units convert and
// add those quickly. It has room for kCapacity terms.
template <class Real>
struct MassSum {
  static constexpr int kCapacity = 512;
  IntOf<Real> high{}, low{};

  FD_SHARED void add(Real mass) {
    const Real whole = mass * 0x1p-20f + kRounder;
    high += rounded_part(whole);
    low += rounded_part(mass - (whole - kRounder) * 0x1p20f + kRounder);
  }
};

FD_SHARED Mass join_halves(int32_t high, int32_t low) { return (int64_t{high} << 20) + low; }

}  // namespace fd
