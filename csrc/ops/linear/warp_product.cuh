// A warp's product of a few rows with one output's weights, which are read once for all of those.
// Its lanes take the inputs in turn, and the order of a sum depends on nothing but its length.
#pragma once

#include "cuda/quad.cuh"
#include "cuda/reduce.cuh"

namespace fd {

inline constexpr int kWarpProductRows = 8;

// `row_at(i)` gives a row's inputs, and the first lane calls `finish(i, sum)` with its result.
template <bool kWhole, class Weight, class RowAt, class Finish>
__device__ __forceinline__ void multiply_rows(const Vector<Weight>& weights, int rows, RowAt row_at,
                                              Finish finish) {
  constexpr int kLoadsInFlight = 4, kStep = kWarpSize * kQuad;
  float sums[kWarpProductRows] = {};
  for (int64_t at = lane_idx() * kQuad; at < weights.size; at += kLoadsInFlight * kStep) {
    Quad<Weight> held[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) held[i] = load_quad<kWhole>(weights, at + i * kStep);
#pragma unroll
    for (int row = 0; row < kWarpProductRows; ++row) {
      if (row >= rows) break;
      const auto inputs = row_at(row);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const auto x = load_quad<kWhole>(inputs, at + i * kStep);
#pragma unroll
        for (int j = 0; j < kQuad; ++j) sums[row] = fmaf(x[j], held[i][j], sums[row]);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < kWarpProductRows; ++row) {
    if (row >= rows) break;
    const float sum = warp_reduce(sums[row], Sum{});
    if (lane_idx() == 0) finish(row, sum);
  }
}

}  // namespace fd
