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
auto& allocations = *new std::map<uintptr_t, Allocation, std::greater<>>;

}  // namespace

void* allocate(size_t bytes, int device) {
  if (open_captures) fd::fail(fd::ErrorKind::kRuntime, "an allocation during a capture");
  ++counts.allocations;
  void* memory;
  if (posix_memalign(&memory, kAlignment, bytes ? bytes : 1) != 0) throw std::bad_alloc();
  memset(memory, kPoison, bytes);
  const auto begin = reinterpret_cast<uintptr_t>(memory);
  allocations[begin] = {begin + bytes,
                        device == kPinned ? nullptr : &streams[device][settings.stream]};
  return memory;
}

void release(void* memory) {
  allocations.erase(reinterpret_cast<uintptr_t>(memory));
  free(memory);
}

const Allocation* find_allocation(const void* address, size_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  const auto found = allocations.lower_bound(begin);
  const bool is_inside =
      found != allocations.end() && begin < found->second.end && bytes <= found->second.end - begin;
  return is_inside ? &found->second : nullptr;
}

const char* objection(const Allocation& allocation, const Stream& stream) {
  if (allocation.stream == nullptr || allocation.stream == &stream) return nullptr;
  return allocation.stream->device == stream.device ? "another stream's memory"
                                                    : "another device's memory";
}

void check_access(const void* address, size_t bytes, size_t alignment, bool is_store) {
  const Allocation* allocation = find_allocation(address, bytes);
  const Launch* launch = running_launch();
  if (launch == nullptr) {
    if (allocation && allocation->stream) {
      fd::fail(fd::ErrorKind::kRuntime, "host code touched device memory");
    }
    return;
  }
  const auto describe = [&] {
    return std::to_string(bytes) + (is_store ? "-byte store" : "-byte load");
  };
  if (kernel_before_may_run()) trap(describe() + " while the kernel before may be running");
  if (reinterpret_cast<uintptr_t>(address) % alignment != 0) trap("misaligned " + describe());
  if (allocation == nullptr) trap("out-of-bounds " + describe());
  if (const char* reason = objection(*allocation, launch->stream))
    trap(describe() + " in " + reason);
  (is_store ? counts.stored_bytes : counts.loaded_bytes) += bytes;
}

}  // namespace emulator
