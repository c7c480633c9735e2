// Powers and logarithms that have the same bits on every device. They use only +, -, * and /, which
// IEEE 754 fixes, and no fused multiply-add, which some CPUs lack. Real is a float or a vector.
#pragma once

#include "core/dtype.h"

namespace fd {

template <class Real>
using IntOf = std::conditional_t<std::is_same_v<Real, float>, int32_t, decltype(Real{} < Real{})>;

template <class Real>
struct WordLanes {
  typedef uint32_t Type __attribute__((vector_size(sizeof(Real))));
};

template <>
struct WordLanes<float> {
  using Type = uint32_t;
};

template <class Real>
using WordOf = typename WordLanes<Real>::Type;

template <class Real, class Integer>
FD_SHARED Real to_real(Integer integer) {
  if constexpr (std::is_same_v<Real, float>) {
    return static_cast<float>(integer);
  } else {
    return __builtin_convertvector(integer, Real);
  }
}

// Rounds toward zero.
template <class Real>
FD_SHARED IntOf<Real> to_integer(Real real) {
  if constexpr (std::is_same_v<Real, float>) {
    return static_cast<int32_t>(real);
  } else {
    return __builtin_convertvector(real, IntOf<Real>);
  }
}

template <class Total, class Lanes>
FD_SHARED Total add_lanes(Lanes lanes) {
  if constexpr (std::is_arithmetic_v<Lanes>) {
    return lanes;
  } else {
    Total total = 0;
    for (size_t lane = 0; lane < sizeof(lanes) / sizeof(lanes[0]); ++lane) total += lanes[lane];
    return total;
  }
}

// Adding this to a float below 2^22 in size rounds it to an integer, held in the sum's low bits.
inline constexpr float kRounder = 0x1.8p23f;

// Sets each z <= 0 to 2^(z + kShift), within 2e-7. Anything below -64, or NaN, counts as -64.
//
// Each step is done for all before the next. One chain of this length would fill a CPU's queue
// before the next chain began.
template <int kShift, class Real, int kCount>
FD_SHARED void exact_exp2(Real (&z)[kCount]) {
  constexpr float kOne = uint64_t{1} << kShift;
  Real whole[kCount], power[kCount];
  const auto for_all = [](auto step) {
    FD_UNROLL
    for (int i = 0; i < kCount; ++i) step(i);
  };
  for_all([&](int i) { z[i] = greater(z[i], Real{} - 64.0f); });
  for_all([&](int i) { whole[i] = z[i] + kRounder; });
  for_all([&](int i) { z[i] -= whole[i] - kRounder; });
  for_all([&](int i) { power[i] = 0.00967151299f * kOne + z[i] * (0.00132647273f * kOne); });
  for_all([&](int i) { power[i] = 0.0555073358f * kOne + z[i] * power[i]; });
  for_all([&](int i) { power[i] = 0.240222424f * kOne + z[i] * power[i]; });
  for_all([&](int i) { power[i] = 0.693147004f * kOne + z[i] * power[i]; });
  for_all([&](int i) { power[i] = kOne + z[i] * power[i]; });
  // The shift drops the rounder's own bits.
  for_all([&](int i) {
    z[i] =
        bit_cast<Real>(bit_cast<IntOf<Real>>(power[i]) + (bit_cast<IntOf<Real>>(whole[i]) << 23));
  });
}

// log2((1 + s) / (1 - s)) for |s| < 0.18.
template <class Real>
FD_SHARED Real log2_ratio(Real s) {
  const Real q = s * s;
  const Real high = 0.577078016f + q * (0.412198583f + q * 0.320598898f);
  return s * (2.88539008f + q * (0.961796694f + q * high));
}

// log2(x / 2^kShift), for a positive, normal x.
template <int kShift = 0, class Real>
FD_SHARED Real exact_log2(Real x) {
  constexpr int32_t kRootOfHalf = 0x3f3504f3;
  const IntOf<Real> exponent = (bit_cast<IntOf<Real>>(x) - kRootOfHalf) >> 23;
  const Real rest = bit_cast<Real>(bit_cast<IntOf<Real>>(x) - (exponent << 23));
  return to_real<Real>(exponent - kShift) + log2_ratio((rest - 1.0f) / (rest + 1.0f));
}

inline constexpr float kSmallestNormal = 0x1p-126f;

}  // namespace fd
