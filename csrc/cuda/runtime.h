// The GPU that a call runs on. This header needs no CUDA toolkit.
#pragma once

#include "core/host.h"

namespace fd {

struct GpuLimits {
  int multiprocessors;
  int shared_bytes;  // the most that one block can ask for
  bool has_clusters;
};

// Makes a device current for as long as it lives.
class CurrentDevice {
 public:
  explicit CurrentDevice(int ordinal);
  CurrentDevice(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  void* previous_context_ = nullptr;
  bool has_switched_ = false;
};

class Gpu {
 public:
  // The device comes before the stream, since Paddle gives the stream of the current device.
  Gpu(int ordinal, Host& host)
      : current_(ordinal), host_(host), ordinal_(ordinal), stream_(host.stream()) {}

  int ordinal() const { return ordinal_; }
  void* stream() const { return stream_; }
  GpuLimits limits() const;
  bool is_capturing() const;

  // Whether kernels can use this host address, as they can in pinned memory.
  bool can_reach(const void* host_memory) const;

  // Uninitialised device memory for this call's kernels.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(host_.allocate_scratch(count * sizeof(T)));
  }

  // Both wait for the stream.
  void wait() const;
  void copy_to_host(void* to, const void* from, int64_t bytes) const;

 private:
  const CurrentDevice current_;
  Host& host_;
  const int ordinal_;
  void* const stream_;
};

}  // namespace fd
