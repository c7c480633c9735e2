// quantized_rows: an embedding lookup in a quantized table, whose rows are its outputs.
#pragma once

#include "ops/quantized/weight.h"

namespace fd {

struct QuantizedRowsParams {
  AnyVector ids;
  QuantizedWeight table;
  int64_t vocab_start;
  AnyMatrix out;

  FD_SHARED int64_t num_items() const { return out.rows * out.cols; }

  FD_SHARED void process(int64_t item) const {
    const int64_t row = item / out.cols, column = item % out.cols, id = ids.integer(row);
    const bool is_here = id >= vocab_start && id - vocab_start < table.outputs;
    out[row].set_real(column, is_here ? table.value(id - vocab_start, column) : 0);
  }
};

}  // namespace fd
