// The memory of a program's run.
#pragma once

#include <map>
#include <memory>

#include "core/host.h"

namespace fd {

// A block goes back as soon as its value is dead, so that the next layer reuses warm memory. Blocks
// serve only their own size. A second run of the same sizes therefore allocates nothing, which is
// what lets a CUDA graph capture it.
class Workspace {
 public:
  Workspace(Host& host, Device device) : host(host), device(device) {}

  // A contiguous tensor that the workspace owns.
  Tensor take(DType dtype, const Shape& shape);
  void give_back(const Tensor& tensor);

  // A tensor for the caller. Only the first run takes it from the host.
  Tensor result(size_t index, DType dtype, const Shape& shape);

  Host& host;
  const Device device;

 private:
  void* allocate(int64_t bytes);

  std::map<int64_t, std::vector<void*>> spare_;  // by size
  std::vector<std::unique_ptr<char[]>> on_cpu_;
  std::vector<Tensor> results_;
};

}  // namespace fd
