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
class Gpu {
 public:
  Gpu(int ordinal, Host& host);
  Gpu(const Gpu&) = delete;
  ~Gpu();

  void* stream() const { return stream_; }
  GpuLimits limits() const;
  bool is_capturing() const;

  // Uninitialised device memory for this call's kernels.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(host_.allocate_scratch(count * sizeof(T)));
  }

  // Waits for the stream.
  void copy_to_host(void* to, const void* from, int64_t bytes) const;

 private:
  Host& host_;
  int ordinal_, previous_ordinal_ = 0;
  void* stream_ = nullptr;
};

}  // namespace fd
