// Launching kernels. Grids and blocks have one dimension.
#pragma once

#include "core/error.h"
#include "cuda/intrinsics.cuh"
#include "cuda/runtime.h"

namespace fd {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) fail(ErrorKind::kRuntime, "CUDA: ", cudaGetErrorString(status));
}

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

// Enough blocks for `items`, but no more than keep the card busy: kernels loop over the rest.
inline int64_t blocks_for(int64_t items, int64_t items_per_block, const Gpu& gpu) {
  constexpr int64_t kBlocksPerMultiprocessor = 32;
  return lesser(ceil_div(items, items_per_block),
                gpu.limits().multiprocessors * kBlocksPerMultiprocessor);
}

// Does nothing for an empty grid.
template <class Params>
void launch(void (*kernel)(Params), LaunchShape shape, const Gpu& gpu, const Params& params) {
  if (shape.blocks == 0) return;
  if (shape.blocks > INT32_MAX) fail(ErrorKind::kValue, "the input is too large for one launch");
  if (shape.shared_bytes > 0) {
    // Always the same value, so that threads launching with different sizes cannot undo each other.
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, kernel));
    const int most = gpu.limits().shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
    if (attributes.maxDynamicSharedSizeBytes != most) {
      check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    }
  }
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};

  cudaLaunchConfig_t config{};
  config.gridDim.x = static_cast<unsigned>(shape.blocks);
  config.blockDim.x = shape.threads;
  config.gridDim.y = config.gridDim.z = config.blockDim.y = config.blockDim.z = 1;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(gpu.stream());
  config.attrs = &cluster;
  config.numAttrs = shape.cluster > 1;
  check_cuda(cudaLaunchKernelEx(&config, kernel, params));
}

__device__ __forceinline__ int64_t grid_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

}  // namespace fd
