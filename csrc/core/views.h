// Strided views: what a kernel's parameter struct holds. An absent argument is an empty view.
#pragma once

#include "core/memory.h"
#include "core/tensor.h"

namespace fd {

template <class T>
struct Vector {
  using Value = std::remove_const_t<T>;
  // Frameworks let any non-zero byte stand for true, which a C++ bool does not.
  using Stored = std::conditional_t<std::is_same_v<Value, bool>, uint8_t, Value>;

  T* data = nullptr;
  int64_t size = 0, stride = 1;

  FD_SHARED Value operator[](int64_t i) const {
    return load(reinterpret_cast<const Stored*>(data + i * stride));
  }
  FD_SHARED void set(int64_t i, Value value) const { store(data + i * stride, value); }
};

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t rows = 0, cols = 0, row_stride = 0, col_stride = 1;

  FD_SHARED Vector<T> operator[](int64_t row) const {
    return {data + row * row_stride, cols, col_stride};
  }
};

// A vector whose dtype is chosen at run time. The branch is uniform, so it costs next to nothing
// outside a kernel's innermost loop, and it spares a template instance for each mix of dtypes.
struct AnyVector {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t size = 0, stride = 1;

  template <class T>
  FD_SHARED Vector<T> as() const {
    return {reinterpret_cast<T*>(data), size, stride};
  }

  FD_SHARED AnyVector slice(int64_t begin, int64_t count) const {
    return {data + begin * stride * size_of(dtype), dtype, count, stride};
  }

  // For a dtype in kIntegers.
  FD_SHARED int64_t integer(int64_t i) const {
    return dtype == DType::kInt64 ? as<int64_t>()[i] : as<int32_t>()[i];
  }

  // For a dtype in kFloats.
  FD_SHARED float real(int64_t i) const {
    if (dtype == DType::kFloat32) return as<float>()[i];
    return dtype == DType::kFloat16 ? to_float(as<Float16>()[i]) : to_float(as<BFloat16>()[i]);
  }

  FD_SHARED void set_real(int64_t i, float value) const {
    if (dtype == DType::kFloat32) return as<float>().set(i, value);
    if (dtype == DType::kFloat16) return as<Float16>().set(i, from_float<Float16>(value));
    as<BFloat16>().set(i, from_float<BFloat16>(value));
  }

  // For a dtype in kNumbers.
  FD_SHARED float number(int64_t i) const {
    if (dtype == DType::kFloat64) return static_cast<float>(as<double>()[i]);
    const bool is_integer = dtype == DType::kInt32 || dtype == DType::kInt64;
    return is_integer ? static_cast<float>(integer(i)) : real(i);
  }
};

struct AnyMatrix {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0, cols = 0, row_stride = 0, col_stride = 1;

  template <class T>
  FD_SHARED Matrix<T> as() const {
    return {reinterpret_cast<T*>(data), rows, cols, row_stride, col_stride};
  }

  FD_SHARED AnyVector operator[](int64_t row) const {
    return {data + row * row_stride * size_of(dtype), dtype, cols, col_stride};
  }
};

// Three dimensions or more. Indexing takes off the first.
template <int kRank>
struct AnyArray {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t sizes[kRank], strides[kRank];

  FD_SHARED auto operator[](int64_t i) const {
    char* item = data + i * strides[0] * size_of(dtype);
    if constexpr (kRank == 3) {
      return AnyMatrix{item, dtype, sizes[1], sizes[2], strides[1], strides[2]};
    } else {
      AnyArray<kRank - 1> rest{item, dtype};
      for (int dim = 1; dim < kRank; ++dim) {
        rest.sizes[dim - 1] = sizes[dim];
        rest.strides[dim - 1] = strides[dim];
      }
      return rest;
    }
  }
};

// Integers of any shape and strides, read in row-major order.
struct FlatIntegers {
  AnyVector elements;  // stride 1, with the count as its size
  int rank = 0;        // at least 1, after neighbouring dimensions have been merged
  int64_t sizes[kMaxRank], strides[kMaxRank];

  FD_SHARED int64_t size() const { return elements.size; }

  FD_SHARED int64_t operator[](int64_t i) const {
    int64_t offset = 0;
    for (int dim = rank - 1; dim > 0; --dim) {
      offset += i % sizes[dim] * strides[dim];
      i /= sizes[dim];
    }
    return elements.integer(offset + i * strides[0]);
  }
};

// A float or int64_t parameter that is either one number or a tensor with an entry for each row.
template <class T>
struct PerRow {
  AnyVector values;
  T scalar{};

  FD_SHARED T operator[](int64_t row) const {
    if (values.data == nullptr) return scalar;
    if constexpr (std::is_same_v<T, float>) {
      return values.number(row);
    } else {
      return values.integer(row);
    }
  }
};

}  // namespace fd
