// CUDA kernels, and code they share with the CPU, reach tensors only through these two functions.
// The emulator replaces this header to count and check every access.
#pragma once

#include "core/compiler.h"

namespace fd {

// nvcc loses track of a pointer that may be null, and would fall back to slower generic accesses.
FD_SHARED void assume_global([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(address));
#endif
}

template <class T>
FD_SHARED T load(const T* address) {
  assume_global(address);
  return *address;
}

template <class T>
FD_SHARED void store(T* address, T value) {
  assume_global(address);
  *address = value;
}

}  // namespace fd
