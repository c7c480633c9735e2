// A gather is a list of row copies. Its parameters offer `num_copies()`, `row_bytes()` and
// `copy(i)`, and cpu/copy_rows.h and cuda/copy_rows.cuh do the rest.
#pragma once

#include "core/views.h"

namespace fd {

struct RowCopy {
  AnyVector from;  // empty: write zeros
  AnyVector to;    // empty: do nothing

  FD_SHARED bool is_dense() const { return from.stride == 1 && to.stride == 1; }

  // For rows of any stride, in a dtype of kFloats. Bits are kept, NaN payloads too.
  FD_SHARED void copy_element(int64_t i) const {
    if (to.dtype == DType::kFloat32) {
      to.as<uint32_t>().set(i, from.data ? from.as<uint32_t>()[i] : 0);
    } else {
      to.as<uint16_t>().set(i, from.data ? from.as<uint16_t>()[i] : 0);
    }
  }
};

// Row `index` of `matrix`, or an empty vector if it has no such row.
FD_SHARED AnyVector row_or_nothing(const AnyMatrix& matrix, int64_t index) {
  return within(index, matrix.rows) ? matrix[index] : AnyVector{};
}

}  // namespace fd
