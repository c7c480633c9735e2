// An op's arguments: how it declares them, and how it turns them into checked views.
#pragma once

#include <limits>

#include "core/fail.h"
#include "core/views.h"

namespace fd {

// Stands for None in an integer argument. Exported programs store it.
inline constexpr int64_t kNone = std::numeric_limits<int64_t>::min();

struct Parameter {
  enum class Scalar { kNo, kBool, kInteger, kReal };

  const char* name;
  bool takes_tensor = false;
  Scalar scalar = Scalar::kNo;
  bool takes_none = false;
  bool is_written = false;
  bool may_be_on_cpu = false;
  const char* later_form = nullptr;

  constexpr Parameter optional() const { return with(&Parameter::takes_none); }
  constexpr Parameter in_place() const { return with(&Parameter::is_written); }
  // The tensor may stay on the CPU when the others are on a GPU.
  constexpr Parameter or_on_cpu() const { return with(&Parameter::may_be_on_cpu); }
  // The op gained this parameter, and those after it, once it had been released. See RegisterOp.
  constexpr Parameter starts_form(const char* form) const {
    Parameter copy = *this;
    copy.later_form = form;
    return copy;
  }

 private:
  constexpr Parameter with(bool Parameter::* flag) const {
    Parameter copy = *this;
    copy.*flag = true;
    return copy;
  }
};

constexpr Parameter tensor(const char* name) { return {name, true}; }
constexpr Parameter flag(const char* name) { return {name, false, Parameter::Scalar::kBool}; }
constexpr Parameter integer(const char* name) { return {name, false, Parameter::Scalar::kInteger}; }
constexpr Parameter real(const char* name) { return {name, false, Parameter::Scalar::kReal}; }
constexpr Parameter per_row(Parameter scalar) { return {scalar.name, true, scalar.scalar}; }

// The sizes that a dimension may have.
struct Extent {
  int64_t min = 0, max = std::numeric_limits<int64_t>::max();

  constexpr Extent() = default;
  constexpr Extent(int64_t exact) : min(exact), max(exact) {}
  constexpr Extent(int64_t min, int64_t max) : min(min), max(max) {}
  constexpr bool has(int64_t size) const { return min <= size && size <= max; }
};

inline constexpr Extent kAnySize;
constexpr Extent at_least(int64_t min) { return {min, kAnySize.max}; }

// The value passed for a parameter. Each view checks dtype and shape, and is empty for None.
struct Arg : Tensor {
  const Parameter* parameter = nullptr;
  bool is_tensor = false;
  int64_t integer = kNone;  // an integer or a flag
  float real = 0;

  const char* name() const { return parameter->name; }
  bool given() const {
    return is_tensor || integer != kNone || parameter->scalar == Parameter::Scalar::kReal;
  }

  // Raises ValueError with a message that starts with the argument's name.
  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    fail(ErrorKind::kValue, name(), ' ', parts...);
  }

  void expect(DTypes dtypes) const;
  void expect(DTypes dtypes, std::initializer_list<Extent> shape) const;
  int64_t integer_in(Extent range) const;

  AnyVector any_vector(DTypes dtypes, Extent size = {}) const;  // [n] or [n, 1]
  AnyMatrix any_matrix(DTypes dtypes, Extent rows = {}, Extent cols = {}) const;
  FlatIntegers flat_integers() const;

  template <class T>
  Vector<T> vector(Extent size = {}) const {
    return any_vector(dtype_of<T>(), size).template as<T>();
  }

  template <class T>
  Matrix<T> matrix(Extent rows = {}, Extent cols = {}) const {
    return any_matrix(dtype_of<T>(), rows, cols).template as<T>();
  }

  template <class... Extents>
  AnyArray<sizeof...(Extents)> any_array(DTypes dtypes, Extents... extents) const {
    expect(dtypes, {extents...});
    AnyArray<sizeof...(Extents)> array{static_cast<char*>(data), dtype};
    const bool is_empty = numel() == 0;  // it may then have no memory to step through
    for (int dim = 0; dim < rank; ++dim) {
      array.sizes[dim] = sizes[dim];
      array.strides[dim] = is_empty ? 0 : strides[dim];
    }
    return array;
  }

  // A tensor of no dimensions applies to every row, as a number does.
  PerRow<float> per_row_real(Extent rows) const { return {per_row_values(kNumbers, rows), real}; }
  PerRow<int64_t> per_row_integer(Extent rows) const {
    return {per_row_values(kIntegers, rows), integer};
  }

 private:
  AnyVector per_row_values(DTypes dtypes, Extent rows) const;
};

}  // namespace fd
