// The GPU that a call runs on. This header needs no CUDA toolkit.
#pragma once

#include <functional>
#include <memory>

#include "core/host.h"

namespace fd {

struct GpuLimits {
  int multiprocessors;
  int shared_bytes;  // the most that one block can ask for
  bool has_clusters;
  bool has_bfloat16;
  bool has_tensor_cores;  // those of sm_80, and code that was built for them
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

  int64_t free_bytes() const;
  // Host memory that the stream can copy to and from while the host goes on.
  std::shared_ptr<void> pinned(int64_t bytes) const;

  // This GPU's word of pinned memory for core/alarm.h. The first use outside a capture makes it,
  // and until then it is null.
  uint32_t* flag() const;

  // Puts a copy on the stream. Either side may be on the host.
  void copy(void* to, const void* from, int64_t bytes) const;

  // Both wait for the stream.
  void wait() const;
  void copy_to_host(void* to, const void* from, int64_t bytes) const;

 private:
  const CurrentDevice current_;
  Host& host_;
  const int ordinal_;
  void* const stream_;
};

// Kernels and their arguments, which one launch runs again.
class Graph {
 public:
  // `work` must launch on the stream that it is given, and neither wait nor allocate. Nothing runs.
  Graph(const Gpu& gpu, const std::function<void(void* stream)>& work);

  void launch(const Gpu& gpu) const;

 private:
  std::shared_ptr<void> executable_;
};

}  // namespace fd
