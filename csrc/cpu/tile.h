// The inner loop of every matrix product on the CPU: a tile of sums that stays in registers.
//
// Each sum takes its terms one after another, in a lane of its own. So its bits do not depend on
// the tile's shape, or on which other rows are there.
#pragma once

#include <utility>

#include "cpu/simd.h"

namespace fd {
namespace {

inline constexpr int kRegisters = kIsa == Isa::kAvx512 ? 32 : 16;
// Without a fused multiply-add, a product needs a register too.
inline constexpr int kMostTileRows = kIsa == Isa::kAvx512 ? 12 : kIsa == Isa::kAvx2 ? 6 : 4;

// The widest tile of these rows, up to `most` vectors, that leaves registers for its operands.
constexpr int tile_vectors(int rows, int most) {
  while (most > 2 && (rows + 1) * most + 2 > kRegisters) most /= 2;
  return most;
}

// Adds x[row][k] * vectors(k) to each row of `sums`, for k in [begin, end). The rows of x are
// kStride floats apart, and `load(k, vectors)` fills an array.
template <int kStride, int kRows, int kVectors, class Load>
FD_SHARED void accumulate(Floats (&sums)[kRows][kVectors], const float* x, int64_t begin,
                          int64_t end, Load load) {
#pragma GCC unroll 2
  for (int64_t k = begin; k < end; ++k) {
    Floats vectors[kVectors];
    load(k, vectors);
    FD_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(x[row * kStride + k]);
      FD_UNROLL
      for (int i = 0; i < kVectors; ++i)
        sums[row][i] = multiply_add(factor, vectors[i], sums[row][i]);
    }
  }
}

// Calls body(row, vector) for each place in a tile, unrolled.
template <int kRows, int kVectors, class Body>
FD_SHARED void for_each_place(Body body) {
  FD_UNROLL
  for (int row = 0; row < kRows; ++row) {
    FD_UNROLL
    for (int i = 0; i < kVectors; ++i) body(row, i);
  }
}

// Cuts rows into the fewest tiles, of nearly equal height.
struct RowTiles {
  int count, height, taller;  // the first `taller` have one more row

  explicit RowTiles(int rows)
      : count(ceil_div(rows, kMostTileRows)), height(rows / count), taller(rows % count) {}

  // Calls `body.operator()<its rows>(its first row)` for each.
  template <class Body>
  FD_SHARED void for_each(Body body) const {
    for (int tile = 0, first = 0; tile < count; ++tile) {
      const int rows = height + (tile < taller);
      [&]<int... kLess>(std::integer_sequence<int, kLess...>) {
        ((rows == kLess + 1 && (body.template operator()<kLess + 1>(first), true)) || ...);
      }(std::make_integer_sequence<int, kMostTileRows>());
      first += rows;
    }
  }
};

// Lane j of vector i changes places with lane i of vector j.
template <int kDistance = kLanes / 2>
FD_SHARED void transpose(Floats (&vectors)[kLanes]) {
  const Ints lane = lane_index(), is_far = (lane & kDistance) != 0;
  FD_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kDistance) continue;
    const Floats a = vectors[i], b = vectors[i + kDistance];
    vectors[i] = __builtin_shuffle(a, b, is_far ? lane - kDistance + kLanes : lane);
    vectors[i + kDistance] = __builtin_shuffle(a, b, is_far ? lane + kLanes : lane + kDistance);
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(vectors);
}

}  // namespace
}  // namespace fd
