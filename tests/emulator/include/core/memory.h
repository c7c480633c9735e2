// Stands in for csrc/core/memory.h, to count and check every access.
#pragma once

#include "core/compiler.h"
#include "emulator.h"

namespace fd {

template <class T>
FD_SHARED T load(const T* address) {
  emulator::check_access(address, sizeof(T), alignof(T), false);
  return *address;
}

template <class T>
FD_SHARED void store(T* address, T value) {
  emulator::check_access(address, sizeof(T), alignof(T), true);
  *address = value;
}

}  // namespace fd
