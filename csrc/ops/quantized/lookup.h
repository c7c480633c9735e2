// quantized_rows: an embedding lookup in a quantized table, whose rows are its outputs.
#pragma once

#include "core/each.h"
#include "ops/quantized/weight.h"

namespace fd {

struct QuantizedRowsParams {
  AnyVector ids;
  QuantizedWeight table;
  int64_t vocab_start;
  AnyMatrix out;

  FD_SHARED int64_t num_items() const { return out.rows * out.cols; }

  // -1 for an id that another shard has.
  FD_SHARED int64_t output_of(int64_t row) const {
    const int64_t id = ids.integer(row);
    return id >= vocab_start && id - vocab_start < table.outputs ? id - vocab_start : -1;
  }

  FD_SHARED void process(int64_t item) const {
    const int64_t row = item / out.cols, column = item % out.cols, output = output_of(row);
    out[row].set_real(column, output < 0 ? 0 : table.value(output, column));
  }
};

// A GPU has a kernel of its own.
void run_cuda(const Each<QuantizedRowsParams>& each, Gpu& gpu);

}  // namespace fd
