// What the CUDA kernels of `linear` have in common.
#pragma once

#include "ops/linear/linear.h"

namespace fd {

struct LinearLaunch {
  AnyMatrix x, by_output, out;
};

// Returns false, and does nothing, for a call that is the plain kernel's.
bool multiply_on_tensor_cores(LinearLaunch plan, Gpu& gpu);

}  // namespace fd
