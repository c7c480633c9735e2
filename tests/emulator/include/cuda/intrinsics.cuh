// Stands in for csrc/cuda/intrinsics.cuh.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>

#include "core/dtype.h"

#define FD_PARAMS const

namespace fd {

template <class T>
T& shared() {
  static char key;
  return *static_cast<T*>(emulator::static_shared(&key, sizeof(T)));
}

inline char* dynamic_shared() { return static_cast<char*>(emulator::dynamic_shared()); }

// The hardware's NaN is this one, whatever went in.
inline float max_or_nan(float a, float b) {
  return a != a || b != b ? __builtin_bit_cast(float, 0x7fffffffu) : a > b ? a : b;
}

template <class T>
uint32_t max_or_nan_pairs(uint32_t a, uint32_t b) {
  const auto half = [&](int shift) {
    const T x{static_cast<uint16_t>(a >> shift)}, y{static_cast<uint16_t>(b >> shift)};
    return uint32_t{from_float<T>(max_or_nan(to_float(x), to_float(y))).bits} << shift;
  };
  return half(0) | half(16);
}

inline uint32_t warp_sum(uint32_t x) {
  const uint64_t* all = emulator::warp_exchange(x);
  return static_cast<uint32_t>(std::accumulate(all, all + 32, uint64_t{0}));
}

inline uint32_t warp_max(uint32_t x) {
  const uint64_t* all = emulator::warp_exchange(x);
  return static_cast<uint32_t>(*std::max_element(all, all + 32));
}

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline float fast_reciprocal(float x) { return 1 / x; }

inline int cluster_size() { return emulator::cluster_dim; }
inline int cluster_rank() { return blockIdx.x % emulator::cluster_dim; }
inline unsigned cluster_idx() { return blockIdx.x / emulator::cluster_dim; }

using emulator::cluster_arrive;
using emulator::cluster_wait;
using emulator::wait_for_kernel_before;

inline void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

template <class T>
T* in_block(int rank, T* variable) {
  return static_cast<T*>(emulator::map_shared(rank, variable));
}

}  // namespace fd
