// The CUDA kernel of a gather. See core/row_copy.h.
#pragma once

#include "core/row_copy.h"
#include "cuda/reduce.cuh"

namespace fd {

// A warp copies one segment of a row, so a few wide rows still spread over the card.
inline constexpr int kCopyThreads = 128, kLoadsInFlight = 4;
inline constexpr int64_t kSegmentBytes = kWarpSize * kLoadsInFlight * sizeof(uint4);

__device__ __forceinline__ void copy_segment(const RowCopy& copy, int64_t begin, int64_t end) {
  const auto addresses =
      reinterpret_cast<uintptr_t>(copy.from.data) | reinterpret_cast<uintptr_t>(copy.to.data);
  if (copy.is_dense() && addresses % sizeof(uint4) == 0) {
    const int count = static_cast<int>(end - begin) / sizeof(uint4);
    uint4 held[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int at = i * kWarpSize + lane_idx();
      if (at < count && copy.from.data) {
        held[i] = load(reinterpret_cast<const uint4*>(copy.from.data + begin) + at);
      }
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int at = i * kWarpSize + lane_idx();
      if (at < count) store(reinterpret_cast<uint4*>(copy.to.data + begin) + at, held[i]);
    }
    begin += count * sizeof(uint4);
  }
  const int shift = copy.to.dtype == DType::kFloat32 ? 2 : 1;
#pragma unroll 1
  for (int64_t col = (begin >> shift) + lane_idx(); col < end >> shift; col += kWarpSize) {
    copy.copy_element(col);
  }
}

// Ten blocks to a multiprocessor keep 80 KB of loads in flight there. One of sm_75 holds eight.
#if __CUDA_ARCH__ == 750
inline constexpr int kCopyBlocks = 8;
#else
inline constexpr int kCopyBlocks = 10;
#endif

template <class Params>
__global__ void __launch_bounds__(kCopyThreads, kCopyBlocks)
    copy_rows_kernel(FD_PARAMS Params params) {
  wait_for_kernel_before();
  const int64_t row_bytes = params.row_bytes(), segments = ceil_div(row_bytes, kSegmentBytes);
  const int64_t item = grid_thread() / kWarpSize, row = item / segments;
  if (row >= params.num_copies()) return;
  const RowCopy copy = params.copy(row);
  const int64_t begin = (item - row * segments) * kSegmentBytes;
  if (copy.to.data) copy_segment(copy, begin, lesser(begin + kSegmentBytes, row_bytes));
}

template <class Params>
void copy_rows(const Params& params, const Gpu& gpu) {
  const int64_t items = params.num_copies() * ceil_div(params.row_bytes(), kSegmentBytes);
  launch_early(copy_rows_kernel<Params>, {ceil_div(items, kCopyThreads / kWarpSize), kCopyThreads},
               gpu, params);
}

}  // namespace fd
