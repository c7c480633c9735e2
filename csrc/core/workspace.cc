#include "core/workspace.h"

#include <algorithm>

namespace fd {
namespace {

int64_t bytes_of(const Tensor& tensor) { return tensor.numel() * size_of(tensor.dtype); }

}  // namespace

Tensor Workspace::take(DType dtype, const Shape& shape) {
  Tensor tensor{.dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, tensor.sizes);
  tensor.set_contiguous_strides();
  std::vector<void*>& spare = spare_[bytes_of(tensor)];
  if (spare.empty()) spare.push_back(allocate(bytes_of(tensor)));
  tensor.data = spare.back();
  spare.pop_back();
  return tensor;
}

void Workspace::give_back(const Tensor& tensor) { spare_[bytes_of(tensor)].push_back(tensor.data); }

Tensor Workspace::result(size_t index, DType dtype, const Shape& shape) {
  if (index == results_.size()) results_.push_back(host.allocate_output(dtype, shape));
  return results_.at(index);
}

void* Workspace::allocate(int64_t bytes) {
  if (!device.is_cpu()) return host.allocate_scratch(bytes);
  constexpr uintptr_t kLine = 64;
  char* memory = on_cpu_.emplace_back(new char[bytes + kLine]).get();
  return memory + (-reinterpret_cast<uintptr_t>(memory) & (kLine - 1));
}

}  // namespace fd
