// Four neighbouring elements of a row, moved in one access where the row allows it.
#pragma once

#include "core/views.h"
#include "cuda/intrinsics.cuh"

namespace fd {

inline constexpr int kQuad = 4;

// It stays in its own type until it is used, since converting would wait for the load.
template <class T>
struct alignas(kQuad * sizeof(T)) Quad {
  T values[kQuad];

  __device__ __forceinline__ float operator[](int i) const { return to_float(values[i]); }
};

// Whether each row of a tensor is made of whole, aligned quads.
template <int kRank>
bool has_whole_quads(const AnyArray<kRank>& array) {
  int64_t steps = array.sizes[kRank - 1];
  for (int dim = 0; dim < kRank - 1; ++dim) steps |= array.strides[dim];
  return array.strides[kRank - 1] == 1 && steps % kQuad == 0 &&
         reinterpret_cast<uintptr_t>(array.data) % (kQuad * size_of(array.dtype)) == 0;
}

inline bool has_whole_quads(const AnyMatrix& matrix) {
  return has_whole_quads(AnyArray<2>{matrix.data,
                                     matrix.dtype,
                                     {matrix.rows, matrix.cols},
                                     {matrix.row_stride, matrix.col_stride}});
}

// The quad from `at` on, with zeros past the row's end. kWhole promises `has_whole_quads`.
template <bool kWhole, class T>
__device__ __forceinline__ Quad<T> load_quad(const Vector<T>& row, int64_t at) {
  Quad<T> quad{};
  if constexpr (kWhole) {
    if (at < row.size) quad = load(reinterpret_cast<const Quad<T>*>(row.data + at));
  } else {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (at + i < row.size) quad.values[i] = row[at + i];
    }
  }
  return quad;
}

template <bool kWhole, class T>
__device__ __forceinline__ void store_quad(const Vector<T>& row, int64_t at, const Quad<T>& quad) {
  if constexpr (kWhole) {
    if (at < row.size) store(reinterpret_cast<Quad<T>*>(row.data + at), quad);
  } else {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (at + i < row.size) row.set(at + i, quad.values[i]);
    }
  }
}

}  // namespace fd
