// The gradient of a gather. Each row is summed in float32 in order of position, and rounded once,
// so every device and thread count gives the same bits.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/embedding/lookups.h"

namespace fd {

// The rows of a tensor of any shape and strides, in row-major order.
struct FlatRows {
  AnyVector first;
  int rank;  // of the dimensions before the last, and at least 1
  int64_t sizes[kMaxRank], strides[kMaxRank];

  // A position fits 32 bits, and so does each size when there is a position at all.
  FD_SHARED AnyVector operator[](uint32_t position) const {
    int64_t offset = 0;
    for (int dim = rank - 1; dim > 0; --dim) {
      const auto size = static_cast<uint32_t>(sizes[dim]);
      offset += position % size * strides[dim];
      position /= size;
    }
    offset += position * strides[0];
    return {first.data + offset * size_of(first.dtype), first.dtype, first.size, first.stride};
  }
};

struct GatherBackwardParams {
  Lookups lookups;
  FlatRows out_grad;
  AnyMatrix weight_grad;  // contiguous, and not empty
};

template <Isa>
void run_simd(const GatherBackwardParams& params);
void run_cuda(const GatherBackwardParams& params, Gpu& gpu);

}  // namespace fd
