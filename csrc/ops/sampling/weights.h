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

// Sums masses, each rounded to the nearest integer, in two 32-bit halves: vector units convert and
// add those quickly.
template <class Real>
struct ExactSum {
  // Adding this rounds a mass to a multiple of 2^20, as adding kRounder does to a whole number.
  static constexpr float kHighRounder = kRounder * 0x1p20f;

  // Sums of floats' bits, which wrap around. `total` takes off the rounders' share.
  WordOf<Real> high{}, low{};
  uint32_t terms = 0;

  FD_SHARED void add(Real mass) {
    const Real whole = mass + kHighRounder;
    high += bit_cast<WordOf<Real>>(whole);
    low += bit_cast<WordOf<Real>>(mass - (whole - (kHighRounder + kRounder)));
    ++terms;
  }

  FD_SHARED void merge(const ExactSum& other) {
    high += other.high, low += other.low, terms += other.terms;
  }

  FD_SHARED Mass total() const {
    return (sum_of(high, kHighRounder) << 20) + sum_of(low, kRounder);
  }

 private:
  FD_SHARED int64_t sum_of(WordOf<Real> bits, float rounder) const {
    return add_lanes<int64_t>(bit_cast<IntOf<Real>>(bits - terms * bit_cast<uint32_t>(rounder)));
  }
};

template <class Real>
struct RoughSum {
  Real sum{};

  FD_SHARED void add(Real mass) { sum += mass; }
  FD_SHARED void merge(const RoughSum& other) { sum += other.sum; }
  FD_SHARED Mass total() const { return static_cast<Mass>(add_lanes<float>(sum)); }
};

// The terms that either sum has room for.
inline constexpr int kSumCapacity = 512;

struct LogitWeights {
  template <class Real>
  using Sum = ExactSum<Real>;

  // A log weight is (value - best) * log2(e) / temperature. At an extreme temperature the factor or
  // the difference would not fit a float, so `prescale`, a power of two, takes a part of the
  // factor.
  float best, prescale = 1, scale;

  FD_SHARED LogitWeights(float best, float temperature) : best(best) {
    if (temperature > 0x1p120f) prescale = 0.25f;
    // Beside a larger best, every other value is too far away to have a weight, at either scale.
    if (temperature < kSmallestNormal && best > -1 && best < 1) prescale = 0x1p32f;
    const double exact = 1.4426950408889634 / (static_cast<double>(temperature) * prescale);
    scale = static_cast<float>(lesser<double>(exact, kLargestFloat));
  }

  template <class Real>
  FD_SHARED Real log_weight(Real value) const {
    if (prescale != 1) [[unlikely]]
      value *= prescale;
    return (value - best * prescale) * scale;
  }

  template <class Real>
  FD_SHARED Real mass(Real value) const {
    Real values[] = {value};
    to_masses(values);
    return values[0];
  }

  template <class Real, int kCount>
  FD_SHARED void to_masses(Real (&values)[kCount]) const {
    FD_UNROLL
    for (Real& value : values) value = log_weight(value);
    exact_exp2<kMassBits>(values);
  }

  // A float's bits, as a fixed-point number, are nearly its logarithm.
  template <class Real>
  FD_SHARED Real rough_mass(Real value) const {
    const Real exponent = log_weight(value) + (127.0f + kMassBits);
    return bit_cast<Real>(to_integer(greater(exponent, Real{}) * 0x1p23f));
  }

  FD_SHARED Key likely_floor() const { return floor_at(best - kLikelyBits / scale / prescale); }
};

struct ProbabilityWeights {
  template <class Real>
  using Sum = ExactSum<Real>;

  float best;

  template <class Real>
  FD_SHARED Real log_weight(Real value) const {
    return exact_log2(greater(value / best, Real{} + kSmallestNormal));
  }

  template <class Real>
  FD_SHARED Real mass(Real value) const {
    return greater(value / best, Real{}) * static_cast<float>(Mass{1} << kMassBits);
  }

  template <class Real>
  FD_SHARED Real rough_mass(Real value) const {
    return mass(value);
  }

  FD_SHARED Key likely_floor() const { return floor_at(best / (1 << kLikelyBits)); }
};

// The same weights at a quarter of the cost, for an estimate. Their sums depend on the order.
template <class Weights>
struct Rough {
  template <class Real>
  using Sum = RoughSum<Real>;

  // No mass is too large by more than this factor, (1 + f) / 2^f at its worst, and none too small.
  static constexpr float kMostFactor = 1.07f;
  // Besides that, rounding moves a sum by less than this part of the row's.
  static constexpr float kMostRounding = 1e-4f;

  Weights exact;

  template <class Real>
  FD_SHARED Real mass(Real value) const {
    return exact.rough_mass(value);
  }
};

}  // namespace fd
