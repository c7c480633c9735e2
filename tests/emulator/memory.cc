// Device memory, and the checks on each access to it.
#include <cstdlib>
#include <cstring>
#include <map>

#include "core/error.h"
#include "emulator.h"

namespace emulator {
namespace {

constexpr size_t kAlignment = 256;  // as cudaMalloc's

// Never destroyed: Python may free arrays after static destructors have run.
auto& end_of_allocation = *new std::map<uintptr_t, uintptr_t, std::greater<>>;

}  // namespace

void* allocate(size_t bytes) {
  void* memory;
  if (posix_memalign(&memory, kAlignment, bytes ? bytes : 1) != 0) throw std::bad_alloc();
  memset(memory, kPoison, bytes);
  const auto begin = reinterpret_cast<uintptr_t>(memory);
  end_of_allocation[begin] = begin + bytes;
  return memory;
}

void release(void* memory) {
  end_of_allocation.erase(reinterpret_cast<uintptr_t>(memory));
  free(memory);
}

bool is_device_memory(const void* address, size_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  const auto allocation = end_of_allocation.lower_bound(begin);
  return allocation != end_of_allocation.end() && begin < allocation->second &&
         bytes <= allocation->second - begin;
}

void check_access(const void* address, size_t bytes, size_t alignment, bool is_store) {
  const bool on_device = is_device_memory(address, bytes);
  if (!in_kernel()) {
    if (on_device) fd::fail(fd::ErrorKind::kRuntime, "host code touched device memory");
    return;
  }
  const auto describe = [&] {
    return std::to_string(bytes) + (is_store ? "-byte store" : "-byte load");
  };
  if (reinterpret_cast<uintptr_t>(address) % alignment != 0) trap("misaligned " + describe());
  if (!on_device) trap("out-of-bounds " + describe());
  (is_store ? counts.stored_bytes : counts.loaded_bytes) += bytes;
}

}  // namespace emulator
