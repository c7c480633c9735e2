// linear: rows times a weight, summed in float32. A row's result does not depend on the other rows.
//
// On the CPU a weight of K inputs and N outputs is best stored as panels, [ceil(N / 32), K, 32], so
// that the product reads it once from end to end. Output n is column n % 32 of panel n / 32. On a
// GPU it is best stored as [N, K].
#pragma once

#include "core/views.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

inline constexpr int kPanelWidth = 32;

inline AnyMatrix transposed(const AnyMatrix& m) {
  return {m.data, m.dtype, m.cols, m.rows, m.col_stride, m.row_stride};
}

struct LinearParams {
  AnyMatrix x;
  AnyArray<3> panels;  // contiguous; or absent, and then there is a matrix
  AnyMatrix matrix;    // [K, N], with any strides
  AnyMatrix out;
};

// panel_rows: an embedding lookup in a table that is stored as panels, to serve as a head too.
struct PanelRowsParams {
  AnyVector ids;
  int64_t vocab_start, rows;
  AnyArray<3> panels;
  Matrix<float> out;
};

template <Isa>
void run_simd(const LinearParams& params);
void run_cuda(const LinearParams& params, Gpu& gpu);
void run_cpu(const PanelRowsParams& params);

}  // namespace fd
