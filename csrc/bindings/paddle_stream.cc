// The only file built with PADDLE_WITH_CUDA. Under it Paddle's other headers need cuDNN's.
#include "paddle/phi/api/include/tensor.h"

namespace fd {

void* current_stream([[maybe_unused]] const paddle::Tensor& tensor) {
#ifdef PADDLE_WITH_CUDA
  return tensor.stream();
#else
  return nullptr;
#endif
}

}  // namespace fd
