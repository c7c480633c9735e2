// Stands in for csrc/cuda/tensor_cores.cuh.
#pragma once

#include <cuda_runtime.h>

#include "cuda/fragments.cuh"

namespace fd {

template <class T>
Sums mma(const Fragment& left, uint32_t right0, uint32_t right1, Sums sums) {
  emulator::mma(std::is_same_v<T, BFloat16>, left.words, right0, right1, sums.values);
  return sums;
}

template <bool kTransposed>
Fragment load_matrices(const void* row) {
  Fragment loaded;
  emulator::load_matrices(kTransposed, row, loaded.words);
  return loaded;
}

using emulator::commit_copies;
using emulator::copy_async;

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

template <class T>
uint32_t pack_pair(float low, float high) {
  return from_float<T>(low).bits | uint32_t{from_float<T>(high).bits} << 16;
}

template <class T>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto of = [&](uint32_t word) {
      return to_float(T{static_cast<uint16_t>(word >> shift)});
    };
    return of(a) * of(b) + of(c);
  };
  return pack_pair<T>(half(0), half(16));
}

inline uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  return (word & mask) ^ flips;
}

inline uint32_t spread_bytes(uint32_t word, bool of_high_half) {
  if (of_high_half) word >>= 16;
  return (word & 0xff) | (word & 0xff00) << 8;
}

}  // namespace fd
