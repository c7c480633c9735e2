// Conservative tests for shared memory between strided tensors.
#pragma once

#include "core/tensor.h"

namespace fd {

bool overlaps_itself(const Tensor& tensor);

// False for separate buffers, and for different rows or columns of one buffer.
bool may_overlap(const Tensor& a, const Tensor& b);

}  // namespace fd
