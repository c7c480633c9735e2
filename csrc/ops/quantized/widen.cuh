// Levels as floats, exactly, and without the slow instruction that converts an integer: a level in
// the low bits of a float whose last place is 1 adds itself to that float.
#pragma once

#include "cuda/tensor_cores.cuh"

namespace fd {

__device__ __forceinline__ float small_to_float(uint32_t level) {
  return bit_cast<float>(bit_cast<uint32_t>(0x1p23f) | level) - 0x1p23f;
}

inline constexpr uint32_t kBothHalves = 0x10001;

template <class T>
inline constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;

template <class T>
inline constexpr uint32_t kOnes = (kIsBFloat16<T> ? 0x3f80 : 0x3c00) * kBothHalves;

// Of the levels in the lowest bits of each half of `pair`, less the middle level.
template <class T, int kBits>
__device__ __forceinline__ uint32_t widen_pair(uint32_t pair) {
  constexpr uint32_t kBase = (kIsBFloat16<T> ? 0x4300 : 0x6400) * kBothHalves;  // 128 or 1,024
  constexpr uint32_t kSigns = 0x8000 * kBothHalves, kMiddle = kBothHalves << (kBits - 1);
  constexpr uint32_t kLessMiddle = kSigns | kBase | kMiddle;
  if constexpr (kIsBFloat16<T> && kBits == 8) {
    // Only seven bits fit. The eighth chooses whether 256 or 128 is taken off.
    return fma_pairs<T>(mask_and_flip(pair, kMiddle - kBothHalves, kBase), kOnes<T>,
                        mask_and_flip(pair, kMiddle, kLessMiddle));
  } else {
    return fma_pairs<T>(mask_and_flip(pair, 2 * kMiddle - kBothHalves, kBase), kOnes<T>,
                        kLessMiddle);
  }
}

// Eight neighbouring places of one output. With 4 bits they are in one word, given twice.
template <class T, int kBits>
__device__ __forceinline__ Fragment widen(uint32_t first, uint32_t second) {
  Fragment chunk;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t pair = spread_bytes(i < 2 ? first : second, i % 2);
    chunk.words[i] = widen_pair<T, kBits>(kBits == 4 && i >= 2 ? pair >> 4 : pair);
  }
  return chunk;
}

}  // namespace fd
