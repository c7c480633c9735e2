// Everything that kernels use beyond plain CUDA C++. The emulator replaces this header.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// Passes a kernel's parameter struct so that taking a member's address makes no local copy.
#define FD_PARAMS const __grid_constant__

namespace fd {

// The block's one uninitialised T in shared memory.
template <class T>
__device__ __forceinline__ T& shared() {
  __shared__ T value;
  return value;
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

// 2^x within 2 ulp, in one instruction.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Before sm_90 a cluster is one block.
#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ int cluster_size() { return __clusterSizeInBlocks(); }
__device__ __forceinline__ int cluster_rank() { return __clusterRelativeBlockRank(); }

// A barrier for all threads of the cluster, which orders their shared memory accesses.
__device__ __forceinline__ void cluster_sync() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}

// The same shared variable in another block of the cluster, which must still be running.
template <class T>
__device__ __forceinline__ T* in_block(int rank, T* variable) {
  return static_cast<T*>(__cluster_map_shared_rank(variable, rank));
}
#else
__device__ __forceinline__ int cluster_size() { return 1; }
__device__ __forceinline__ int cluster_rank() { return 0; }
__device__ __forceinline__ void cluster_sync() { __syncthreads(); }

template <class T>
__device__ __forceinline__ T* in_block(int, T* variable) {
  return variable;
}
#endif

}  // namespace fd
