// The operands of the tensor cores, and which tensors can feed them.
//
// A warp holds an 8 x 8 matrix of 16-bit floats in one word a lane: lane i has row i / 4, and
// columns 2 * (i % 4) and the next, low half first. A fragment is a lane's part of an operand.
#pragma once

#include "core/views.h"
#include "cuda/runtime.h"
#include "cuda/settings.h"

namespace fd {

// Four such matrices. As the 16 x 16 left operand of a product they are its top left, bottom left,
// top right and bottom right.
struct alignas(16) Fragment {
  uint32_t words[4];
};

// Of a 16 x 8 product: the lane's two columns in row i / 4, and then in row i / 4 + 8.
struct alignas(16) Sums {
  float values[4];
};

// The 16-bit elements in a chunk, the 16 bytes that a lane moves at once.
inline constexpr int kChunk = 8;

inline bool uses_tensor_cores(DType dtype, const Gpu& gpu) {
  return size_of(dtype) == 2 && gpu.limits().has_tensor_cores && !plain_kernels_forced();
}

// Whether each row of a 16-bit tensor is made of whole, aligned chunks.
template <int kRank>
bool has_whole_chunks(const AnyArray<kRank>& array) {
  int64_t steps = array.sizes[kRank - 1];
  for (int dim = 0; dim < kRank - 1; ++dim) steps |= array.sizes[dim] > 1 ? array.strides[dim] : 0;
  return array.strides[kRank - 1] == 1 && steps % kChunk == 0 &&
         reinterpret_cast<uintptr_t>(array.data) % sizeof(Fragment) == 0;
}

inline bool has_whole_chunks(const AnyMatrix& matrix) {
  return has_whole_chunks(AnyArray<2>{matrix.data,
                                      matrix.dtype,
                                      {matrix.rows, matrix.cols},
                                      {matrix.row_stride, matrix.col_stride}});
}

}  // namespace fd
