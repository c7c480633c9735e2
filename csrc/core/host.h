// What an op needs from the framework that called it.
#pragma once

#include "core/tensor.h"

namespace fd {

class Host {
 public:
  // A new contiguous tensor on the op's device, returned to the caller as the next output.
  virtual Tensor allocate_output(DType dtype, const Shape& shape) = 0;
  // Device memory that stays valid for the work that this call puts on the stream.
  virtual void* allocate_scratch(int64_t bytes) = 0;
  // The framework's current CUDA stream on the op's device, which is the current one.
  virtual void* stream() = 0;
  // A draw from the framework's generator.
  virtual int64_t random_seed() = 0;
  // Bracket a long CPU kernel, which calls none of the above.
  virtual void release_interpreter() {}
  virtual void acquire_interpreter() {}
  // Lets Ctrl-C end a long run of ops, by an exception.
  virtual void check_signals() {}

 protected:
  ~Host() = default;
};

}  // namespace fd
