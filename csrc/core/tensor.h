// A framework's tensor, as ops see it. It owns nothing.
#pragma once

#include <utility>
#include <vector>

#include "core/dtype.h"

namespace fd {

inline constexpr int kMaxRank = 8;

// The size of a dimension that is not known while a program is traced, or until data is read.
inline constexpr int64_t kUnknown = -1;

using Shape = std::vector<int64_t>;

struct Device {
  int gpu = -1;  // the CUDA ordinal; negative on the CPU

  bool is_cpu() const { return gpu < 0; }
  bool operator==(const Device&) const = default;
};

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];  // in elements; zero and negative ones are allowed

  // Shape rules run before any check, so a dimension that the tensor lacks is merely unknown.
  int64_t size(int dim) const { return within(dim, rank) ? sizes[dim] : kUnknown; }

  Shape shape() const { return Shape(sizes, sizes + rank); }

  int64_t numel() const {
    int64_t count = 1;
    for (int dim = 0; dim < rank; ++dim) count *= sizes[dim];
    return count;
  }

  void set_contiguous_strides() {
    int64_t stride = 1;
    for (int dim = rank - 1; dim >= 0; --dim) {
      strides[dim] = stride;
      stride *= sizes[dim];
    }
  }

  bool is_contiguous() const {
    int64_t stride = 1;
    for (int dim = rank - 1; dim >= 0; stride *= sizes[dim--]) {
      if (sizes[dim] > 1 && strides[dim] != stride) return numel() == 0;
    }
    return true;
  }

  // The bytes [first, second), counted from `data`, between its lowest and highest elements.
  std::pair<int64_t, int64_t> byte_span() const {
    int64_t low = 0, high = 1;
    for (int dim = 0; dim < rank; ++dim) {
      (strides[dim] < 0 ? low : high) += (sizes[dim] - 1) * strides[dim];
    }
    return {low * size_of(dtype), high * size_of(dtype)};
  }
};

}  // namespace fd
