// The CUDA product with a quantized weight, or with a stack of them.
#pragma once

#include "ops/linear/row_tile.cuh"
#include "ops/quantized/product.h"

namespace fd {

// `out` may have any float dtype.
struct QuantizedProduct : QuantizedLinearParams {
  Routing routing;
};

void multiply(QuantizedProduct product, Gpu& gpu);

// Whether rows of this dtype would go to the tensor cores.
bool suits_tensor_cores(DType rows, const QuantizedWeight& weight, const Gpu& gpu);
// The rows are of whole chunks, with their inputs in the order of the weight's places.
void multiply_on_tensor_cores(const QuantizedProduct& product, Gpu& gpu);

}  // namespace fd
