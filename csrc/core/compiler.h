// What code shared by the host compiler and nvcc needs from either.
#pragma once

#include <cstdint>
#include <cstring>

// FD_SHARED code runs anywhere. FD_TWIN code is the part of a kernel that its CPU twin shares: it
// may call what only the device has. FD_TWIN_CALLED code stays out of line on a GPU.
#ifdef __CUDACC__
#define FD_SHARED __host__ __device__ __forceinline__
#define FD_TWIN __device__ __forceinline__
#define FD_TWIN_CALLED __device__ __noinline__ inline
#define FD_UNROLL _Pragma("unroll")
#elif defined(__SANITIZE_ADDRESS__)
// Instrumenting every inlined and unrolled copy takes far longer than the tests that use them.
#define FD_SHARED inline
#define FD_TWIN inline
#define FD_TWIN_CALLED inline
#define FD_UNROLL
#else
#define FD_SHARED __attribute__((always_inline)) inline
#define FD_TWIN inline
#define FD_TWIN_CALLED FD_SHARED
#define FD_UNROLL _Pragma("GCC unroll 16")
#endif

namespace fd {

template <class To, class From>
FD_SHARED To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// These take vectors of lanes as well as numbers.
template <class T>
FD_SHARED constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FD_SHARED constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

template <class T>
FD_SHARED constexpr T ceil_div(T a, decltype(a) b) {
  return (a + b - 1) / b;
}

// The nearest number from 0 to `most`.
FD_SHARED constexpr int64_t clamped(int64_t value, int64_t most) {
  return lesser(greater<int64_t>(value, 0), most);
}

// Whether 0 <= index < size.
FD_SHARED constexpr bool within(int64_t index, int64_t size) { return index >= 0 && index < size; }

FD_SHARED int count_bits(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

// The position of the lowest set bit; `bits` is not 0.
FD_SHARED int lowest_bit(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __ffsll(static_cast<long long>(bits)) - 1;
#else
  return __builtin_ctzll(bits);
#endif
}

// The number of bits needed to write `value`.
FD_SHARED int bit_width(uint64_t value) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(static_cast<long long>(value));
#else
  return value == 0 ? 0 : 64 - __builtin_clzll(value);
#endif
}

}  // namespace fd
