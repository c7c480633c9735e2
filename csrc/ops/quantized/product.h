// quantized_linear: rows times a weight of 4 or 8 bits. A row's result does not depend on the
// other rows. The CPU rounds each block of a row to int8, and a GPU does not.
#pragma once

#include "ops/quantized/weight.h"

namespace fd {

struct QuantizedLinearParams {
  AnyMatrix x;
  QuantizedWeight weight;
  AnyMatrix out;
};

// For a weight of 16 bits. The rows are rounded to bfloat16 instead.
struct BFloat16LinearParams : QuantizedLinearParams {};

template <Isa>
void run_simd(const BFloat16LinearParams& params);
template <Isa>
void run_simd(const QuantizedLinearParams& params);
void run_cuda(const QuantizedLinearParams& params, Gpu& gpu);

}  // namespace fd
