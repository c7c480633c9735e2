// The CUDA product with a weight of floats, or with a stack of them.
#pragma once

#include "ops/linear/linear.h"
#include "ops/linear/row_tile.cuh"

namespace fd {

struct LinearProduct {
  AnyMatrix x;          // in float32 or the weights' dtype
  AnyArray<3> weights;  // [matrices, outputs, inputs]
  AnyMatrix out;        // in any float dtype
  Routing routing;
};

void multiply(const LinearProduct& product, Gpu& gpu);

// Whether rows of this dtype would go to the tensor cores.
bool suits_tensor_cores(DType rows, const AnyArray<3>& weights, const Gpu& gpu);
void multiply_on_tensor_cores(LinearProduct product, Gpu& gpu);

}  // namespace fd
