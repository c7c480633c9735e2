// Element types, and exact conversions for the two 16-bit floats.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "core/compiler.h"

namespace fd {

enum class DType : uint8_t { kBool, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64 };

inline constexpr const char* kDTypeNames[] = {"bool",     "int32",   "int64",  "float16",
                                              "bfloat16", "float32", "float64"};
inline constexpr int kNumDTypes = sizeof(kDTypeNames) / sizeof(*kDTypeNames);

constexpr const char* name_of(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

FD_SHARED constexpr int size_of(DType dtype) {
  if (dtype == DType::kBool) return 1;
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) return 2;
  return dtype == DType::kInt32 || dtype == DType::kFloat32 ? 4 : 8;
}

// The dtypes that an argument may have.
class DTypes {
 public:
  constexpr DTypes(DType dtype) : bits_(1u << static_cast<int>(dtype)) {}
  constexpr DTypes(std::initializer_list<DTypes> sets) {
    for (const DTypes set : sets) bits_ |= set.bits_;
  }
  constexpr bool has(DType dtype) const { return bits_ & DTypes(dtype).bits_; }

 private:
  unsigned bits_ = 0;
};

inline constexpr DTypes kFloats = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr DTypes kIntegers = {DType::kInt32, DType::kInt64};
inline constexpr DTypes kNumbers = {kFloats, kIntegers, DType::kFloat64};

inline constexpr float kInfinity = __builtin_huge_valf();

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
constexpr DType dtype_of() {
  using U = std::remove_const_t<T>;
  if constexpr (std::is_same_v<U, bool>) return DType::kBool;
  if constexpr (std::is_same_v<U, int32_t>) return DType::kInt32;
  if constexpr (std::is_same_v<U, int64_t>) return DType::kInt64;
  if constexpr (std::is_same_v<U, Float16>) return DType::kFloat16;
  if constexpr (std::is_same_v<U, BFloat16>) return DType::kBFloat16;
  if constexpr (std::is_same_v<U, float>) return DType::kFloat32;
  if constexpr (std::is_same_v<U, double>) return DType::kFloat64;
}

FD_SHARED float to_float(float x) { return x; }

FD_SHARED float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

FD_SHARED float to_float(Float16 x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
#else
  const uint32_t sign = uint32_t{x.bits & 0x8000u} << 16;
  const uint32_t rest = x.bits & 0x7fffu;
  if (rest < 0x0400) return bit_cast<float>(sign | bit_cast<uint32_t>(rest * 0x1p-24f));
  const uint32_t rebias = rest < 0x7c00 ? 112 : 224;  // infinities and NaNs stay at the top
  return bit_cast<float>(sign | ((rest << 13) + (rebias << 23)));
#endif
}

// Rounds to the nearest value of T, ties to even.
template <class T>
FD_SHARED T from_float(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    return {static_cast<uint16_t>(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else {
    static_assert(std::is_same_v<T, Float16>);
#ifdef __CUDA_ARCH__
    uint16_t result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(x));
    return {result};
#else
    if (x != x) return {0x7fff};
    const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000;
    const uint32_t rest = bit_cast<uint32_t>(x) & 0x7fffffff;
    // Below 2^-14, adding 0.5 makes the float adder round to float16's fixed step of 2^-24.
    const uint32_t tiny = bit_cast<uint32_t>(bit_cast<float>(rest) + 0.5f) & 0x7ff;
    const uint32_t normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    return {static_cast<uint16_t>(sign | (rest < 113u << 23 ? tiny : lesser(normal, 0x7c00u)))};
#endif
  }
}

// Calls `body(T{})` with the C++ type of a dtype in kFloats.
template <class Body>
inline decltype(auto) with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(Float16{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  return body(float{});
}

}  // namespace fd
