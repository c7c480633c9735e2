// Reading a plain matrix with a lane for each output, as panels hold it.
#pragma once

#include "cpu/simd_math.h"
#include "cpu/tile.h"
#include "ops/linear/linear.h"

namespace fd {
namespace {

// Lane j of `to[k * stride]` gets `matrix[row + j][first + k]`, or zero outside the matrix, for k
// below `count`. It may write up to a multiple of kLanes.
FD_SHARED void load_columns(const AnyMatrix& matrix, int64_t row, int64_t first, int64_t count,
                            Floats* to, int stride) {
  if (matrix.col_stride != 1 || matrix.row_stride == 1) {
    const AnyMatrix columns = transposed(matrix);
    for (int64_t k = 0; k < count; ++k)
      to[k * stride] = first + k < columns.rows ? load_floats(columns[first + k], row) : Floats{};
    return;
  }
  for (int64_t k = 0; k < count; k += kLanes) {
    Floats square[kLanes];
    for (int j = 0; j < kLanes; ++j)
      square[j] = row + j < matrix.rows ? load_floats(matrix[row + j], first + k) : Floats{};
    transpose(square);
    for (int j = 0; j < kLanes; ++j) to[(k + j) * stride] = square[j];
  }
}

}  // namespace
}  // namespace fd
