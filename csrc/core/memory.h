// CUDA kernels, and code they share with the CPU, reach tensors only through these two functions.
// The emulator replaces this header to count and check every access.
#pragma once

#include "core/compiler.h"

namespace fd {

template <class T>
FD_SHARED T load(const T* address) {
  return *address;
}

template <class T>
FD_SHARED void store(T* address, T value) {
  *address = value;
}

}  // namespace fd
