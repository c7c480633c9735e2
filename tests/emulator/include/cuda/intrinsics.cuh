// Stands in for csrc/cuda/intrinsics.cuh.
#pragma once

#include <cuda_runtime.h>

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

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline int cluster_size() { return emulator::cluster_dim; }
inline int cluster_rank() { return blockIdx.x % emulator::cluster_dim; }
inline void cluster_sync() { emulator::cluster_barrier(); }

template <class T>
T* in_block(int rank, T* variable) {
  return static_cast<T*>(emulator::map_shared(rank, variable));
}

}  // namespace fd
