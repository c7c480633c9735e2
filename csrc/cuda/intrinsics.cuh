// Everything that kernels use beyond plain CUDA C++. The emulator replaces this header.
#pragma once

#include <cuda_runtime.h>

#include "core/dtype.h"

// Passes a kernel's parameter struct so that taking a member's address makes no local copy.
#define FD_PARAMS const __grid_constant__

namespace fd {

// The block's one uninitialised T in shared memory.
template <class T>
__device__ __forceinline__ T& shared() {
  __shared__ __align__(alignof(T)) char bytes[sizeof(T)];
  return *reinterpret_cast<T*>(bytes);
}

// The `shared_bytes` that the launch asked for, aligned to 16.
__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

// The greater, or a NaN if either is one.
__device__ __forceinline__ float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return a > b || a != a ? a : b;
#endif
}

// max_or_nan of each half of two words that hold a pair of T.
template <class T>
__device__ __forceinline__ uint32_t max_or_nan_pairs(uint32_t a, uint32_t b) {
  uint32_t result = 0;
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
#else
  for (int shift = 0; shift < 32; shift += 16) {
    const T x{static_cast<uint16_t>(a >> shift)}, y{static_cast<uint16_t>(b >> shift)};
    result |= uint32_t{from_float<T>(max_or_nan(to_float(x), to_float(y))).bits} << shift;
  }
#endif
  return result;
}

// Over all lanes, each in one instruction from sm_80 on.
#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ uint32_t warp_sum(uint32_t x) { return __reduce_add_sync(~0u, x); }
__device__ __forceinline__ uint32_t warp_max(uint32_t x) { return __reduce_max_sync(~0u, x); }
#else
__device__ __forceinline__ uint32_t warp_sum(uint32_t x) {
  for (int lanes = 1; lanes < 32; lanes *= 2) x += __shfl_xor_sync(~0u, x, lanes);
  return x;
}

__device__ __forceinline__ uint32_t warp_max(uint32_t x) {
  for (int lanes = 1; lanes < 32; lanes *= 2) x = greater(x, __shfl_xor_sync(~0u, x, lanes));
  return x;
}
#endif

// 2^x within 2 ulp, in one instruction.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// 1 / x within 1 ulp, in one instruction.
__device__ __forceinline__ float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Waits until the kernel before this one on the stream has ended, and its writes can be seen. See
// launch_early. After a plain launch it returns at once.
__device__ __forceinline__ void wait_for_kernel_before() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Before sm_90 a cluster is one block.
#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ int cluster_size() { return __clusterSizeInBlocks(); }
__device__ __forceinline__ int cluster_rank() { return __clusterRelativeBlockRank(); }
__device__ __forceinline__ unsigned cluster_idx() { return __clusterIdx().x; }

// A barrier for all threads of the cluster, which orders their shared memory accesses.
__device__ __forceinline__ void cluster_sync() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}

// The halves of a barrier that orders nothing. It shows that the other blocks have started.
__device__ __forceinline__ void cluster_arrive() { __cluster_barrier_arrive_relaxed(); }
__device__ __forceinline__ void cluster_wait() { __cluster_barrier_wait(); }

// The same shared variable in another block of the cluster, which must still be running.
template <class T>
__device__ __forceinline__ T* in_block(int rank, T* variable) {
  return static_cast<T*>(__cluster_map_shared_rank(variable, rank));
}
#else
__device__ __forceinline__ int cluster_size() { return 1; }
__device__ __forceinline__ int cluster_rank() { return 0; }
__device__ __forceinline__ unsigned cluster_idx() { return blockIdx.x; }
__device__ __forceinline__ void cluster_sync() { __syncthreads(); }
__device__ __forceinline__ void cluster_arrive() {}
__device__ __forceinline__ void cluster_wait() {}

template <class T>
__device__ __forceinline__ T* in_block(int, T* variable) {
  return variable;
}
#endif

}  // namespace fd
