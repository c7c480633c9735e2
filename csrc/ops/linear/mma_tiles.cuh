// What the products on the tensor cores have in common. Weights are the 16-row operand, and rows of
// x the 8-column one. A block's warps share out the inputs, and then add their sums in order.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/tensor_cores.cuh"
#include "ops/linear/row_tile.cuh"

namespace fd {

inline constexpr int kMmaWarps = 8, kMmaThreads = kMmaWarps * kWarpSize;
inline constexpr int kTileOutputs = 16, kTileRows = 8;
inline constexpr int kStep = 4 * kChunk;  // of inputs; four lanes read a step of a row

__device__ __forceinline__ int lane_col() { return lane_idx() % 4 * kChunk; }

// A lane's chunks of every eighth of `count` rows, which are `row_of(0)` and so on in a matrix. The
// last row stands in for those past it, whose sums are never written.
template <class T, int kRows>
struct Chunks {
  const T* rows[kRows];

  template <class RowOf>
  __device__ __forceinline__ Chunks(const AnyMatrix& matrix, int count, RowOf row_of) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = row_of(lesser(8 * i + lane_idx() / 4, count - 1));
      rows[i] = matrix.as<const T>()[row].data + lane_col();
    }
  }

  __device__ __forceinline__ Chunks(const AnyMatrix& x, const RowTile& tile)
      : Chunks(x, tile.rows, [&](int i) { return tile.x_row(i); }) {}

  __device__ __forceinline__ Fragment at(int row, int col) const {
    return load(reinterpret_cast<const Fragment*>(rows[row] + col));
  }

  __device__ __forceinline__ void advance(int cols) {
#pragma unroll
    for (const T*& row : rows) row += cols;
  }
};

// Adds one step's products. A dot product's terms may go in any order that both sides agree on, so
// each operand is a plain chunk: of the lane's two outputs, and of its row.
template <class T>
__device__ __forceinline__ Sums multiply_chunks(const Fragment& top, const Fragment& bottom,
                                                const Fragment& row, Sums sums) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const Fragment square{top.words[i], bottom.words[i], top.words[i + 1], bottom.words[i + 1]};
    sums = mma<T>(square, row.words[i], row.words[i + 1], sums);
  }
  return sums;
}

// Each warp's sums, for as many tiles as there are warps to add them.
template <int kTiles>
struct SumsOfWarps {
  static constexpr int kAtOnce = lesser(kTiles, kMmaWarps);
  Sums of[kMmaWarps][kAtOnce][kWarpSize];
};

// Adds up the warps' sums, and writes them. `output_of(i, half)` is the lane's top or bottom output
// in the ith tile of outputs. Warps may use `memory` for something else until they call this.
template <int kOutputTiles, int kRowTiles, class OutputOf>
__device__ __forceinline__ void write_sums(const Sums (&sums)[kOutputTiles][kRowTiles],
                                           SumsOfWarps<kOutputTiles * kRowTiles>& memory,
                                           const AnyMatrix& out, const RowTile& tile,
                                           OutputOf output_of) {
  constexpr int kAtOnce = SumsOfWarps<kOutputTiles * kRowTiles>::kAtOnce;
#pragma unroll
  for (int first = 0; first < kOutputTiles * kRowTiles; first += kAtOnce) {
    __syncthreads();
#pragma unroll
    for (int i = first; i < first + kAtOnce; ++i)
      memory.of[warp_idx()][i - first][lane_idx()] = sums[i / kRowTiles][i % kRowTiles];
    __syncthreads();
    if (warp_idx() >= kAtOnce) continue;
    Sums total{};
#pragma unroll
    for (int warp = 0; warp < kMmaWarps; ++warp) {
      const Sums part = memory.of[warp][warp_idx()][lane_idx()];
#pragma unroll
      for (int i = 0; i < 4; ++i) total.values[i] += part.values[i];
    }
    const int own = first + warp_idx();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = own % kRowTiles * kTileRows + lane_idx() % 4 * 2 + i;
      if (row >= tile.rows) break;
      const AnyVector outputs = out[tile.out_row(row)];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t output = output_of(own / kRowTiles, half);
        if (output < out.cols) outputs.set_real(output, total.values[2 * half + i]);
      }
    }
  }
}

}  // namespace fd
