// What the layers' CPU kernels add to cpu/simd.h: rows of any dtype and stride, and activations.
// A lane's result never depends on its neighbours or its place, so neither does a token's.
#pragma once

#include <memory>

#include "core/views.h"
#include "cpu/simd.h"

namespace fd {
namespace {

constexpr int64_t vectors_for(int64_t floats) { return ceil_div(floats, kLanes); }

inline std::unique_ptr<Floats[]> scratch_vectors(int64_t count) {
  return std::make_unique_for_overwrite<Floats[]>(count);
}

[[gnu::noinline]] inline Floats load_singly(const AnyVector& row, int64_t at) {
  float lanes[kLanes] = {};
  for (int64_t i = at; i < lesser(at + kLanes, row.size); ++i) lanes[i - at] = row.real(i);
  return load_floats(lanes);
}

[[gnu::noinline]] inline void store_singly(const AnyVector& row, int64_t at, Floats x) {
  for (int64_t i = at; i < lesser(at + kLanes, row.size); ++i) row.set_real(i, x[i - at]);
}

// The elements from `at` on, with zeros past the row's end.
FD_SHARED Floats load_floats(const AnyVector& row, int64_t at) {
  // The copy lets the compiler keep `row` in registers.
  if (row.stride != 1 || at + kLanes > row.size) return load_singly(AnyVector(row), at);
  if (row.dtype == DType::kFloat32) return load_floats(row.as<float>().data + at);
  if (row.dtype == DType::kFloat16) return load_floats(row.as<Float16>().data + at);
  return load_floats(row.as<BFloat16>().data + at);
}

// Drops the lanes past the row's end.
FD_SHARED void store_floats(const AnyVector& row, int64_t at, Floats x) {
  if (row.stride != 1 || at + kLanes > row.size) return store_singly(AnyVector(row), at, x);
  if (row.dtype == DType::kFloat32) return store_floats(row.as<float>().data + at, x);
  if (row.dtype == DType::kFloat16) return store_floats(row.as<Float16>().data + at, x);
  store_floats(row.as<BFloat16>().data + at, x);
}

FD_SHARED void read_row(const AnyVector row, Floats* to) {
  for (int64_t at = 0; at < row.size; at += kLanes) *to++ = load_floats(row, at);
}

FD_SHARED void write_row(const AnyVector row, const Floats* from) {
  for (int64_t at = 0; at < row.size; at += kLanes) store_floats(row, at, *from++);
}

FD_SHARED void zero_row(const AnyVector row) {
  for (int64_t at = 0; at < row.size; at += kLanes) store_floats(row, at, Floats{});
}

// Into the L2 cache, which can have more lines on their way than L1. Any address will do.
FD_SHARED void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// A sum along a row takes two vectors in turn on AVX2, and so rounds as AVX-512's sixteen lanes do.
// The portable build has no fused multiply-add, so it cannot match them.
inline constexpr int kSumVectors = kIsa == Isa::kAvx2 ? 2 : 1;

struct RowSum {
  Floats parts[kSumVectors] = {};

  // Calls `add(i, sum)` for each of a row's vectors, with the part that takes it.
  template <class Add>
  FD_SHARED static RowSum over(int64_t vectors, Add add) {
    RowSum sum;
    for (int64_t i = 0; i < vectors; i += kSumVectors) {
      add(i, sum.parts[0]);
      if (kSumVectors == 2 && i + 1 < vectors) add(i + 1, sum.parts[kSumVectors - 1]);
    }
    return sum;
  }

  FD_SHARED float total() const {
    return sum_of(kSumVectors == 2 ? parts[0] + parts[kSumVectors - 1] : parts[0]);
  }
};

// The sums of each neighbouring pair of lanes: those of `a`, then those of `b`.
FD_SHARED Floats add_pairs(Floats a, Floats b) {
  return __builtin_shuffle(a, b, 2 * lane_index()) + __builtin_shuffle(a, b, 2 * lane_index() + 1);
}

// Lane i of the result is the sum of the lanes of `rows[i]`. It takes three instructions a row,
// where `sum_of` takes up to eight.
template <int kCount = kLanes>
FD_SHARED Floats sum_each(const Floats* rows) {
  if constexpr (kCount == 1) {
    return rows[0];
  } else {
    return add_pairs(sum_each<kCount / 2>(rows), sum_each<kCount / 2>(rows + kCount / 2));
  }
}

// The coefficients start with the highest power's.
template <class... Rest>
FD_SHARED Floats polynomial(Floats x, float highest, Rest... rest) {
  Floats sum = splat(highest);
  ((sum = multiply_add(sum, x, splat(rest))), ...);
  return sum;
}

// e^x within 2 ulp. It is 0 below -87, which keeps slow denormals out, and infinite above 88.37.
FD_SHARED Floats exp_lanes(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0x1.62ep-1f, kLn2Low = 0x1.0bfbe8p-15f;
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats capped = x > 89.0f ? 89.0f : x;
  const Floats biased = multiply_add(capped, splat(kLog2E), splat(kRounder));
  const Floats whole = biased - kRounder;
  const Floats rest =
      multiply_add(whole, splat(-kLn2Low), multiply_add(whole, splat(-kLn2High), capped));
  const Floats series =
      polynomial(rest, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f);
  return x < -87.0f ? 0.0f : series * Floats(Words(biased) << 23);
}

FD_SHARED Floats silu_lanes(Floats x) { return x / (1 + exp_lanes(-x)); }

// cap * tanh(x / cap). Near 0 the form with e^x would cancel, so a series takes over.
FD_SHARED Floats soft_cap_lanes(Floats x, float cap) {
  const Floats y = x * (1 / cap), square = y * y;
  const Floats series = polynomial(square, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1.f);
  return square < 1 / 16.f ? x * series : cap - 2 * cap / (1 + exp_lanes(2 * y));
}

// log(1 + e^x), as max(x, 0) + log(1 + u) for u = e^-|x|. That log is 2 atanh(u / (2 + u)), whose
// series keeps its relative accuracy as u nears 0.
FD_SHARED Floats softplus_lanes(Floats x) {
  const Floats u = exp_lanes(x > 0 ? -x : x), z = u / (2 + u);
  const Floats series =
      polynomial(z * z, 2 / 13.f, 2 / 11.f, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2.f);
  return multiply_add(z, series, x > 0 ? x : 0.0f);
}

}  // namespace
}  // namespace fd
