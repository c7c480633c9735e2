#pragma once

#include "core/row_copy.h"
#include "cuda/runtime.h"

namespace fd {

struct GatherParams {
  FlatIntegers ids;
  AnyMatrix weight;
  int64_t vocab_start;  // not negative
  AnyMatrix out;

  FD_SHARED int64_t num_copies() const { return out.rows; }
  FD_SHARED int64_t row_bytes() const { return out.cols * size_of(out.dtype); }

  FD_SHARED RowCopy copy(int64_t i) const {
    const int64_t id = ids[i];
    return {row_or_nothing(weight, id < vocab_start ? -1 : id - vocab_start), out[i]};
  }
};

void run_cpu(const GatherParams& params);
void run_cuda(const GatherParams& params, Gpu& gpu);

}  // namespace fd
