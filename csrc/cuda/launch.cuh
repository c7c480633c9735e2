// Launching kernels. Grids and blocks have one dimension.
#pragma once

#include "core/fail.h"
#include "cuda/intrinsics.cuh"
#include "cuda/runtime.h"
#include "cuda/settings.h"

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
  bool starts_early = false;  // set by launch_early
};

// Enough blocks for `items`, but no more than keep the card busy: kernels loop over the rest.
inline int64_t blocks_for(int64_t items, int64_t items_per_block, const Gpu& gpu) {
  constexpr int64_t kBlocksPerMultiprocessor = 32;
  return lesser(ceil_div(items, items_per_block),
                gpu.limits().multiprocessors * kBlocksPerMultiprocessor);
}

// Lets `kernel` have all the shared memory that the card can give it. The setting is always the
// same, so that threads which launch with different sizes cannot undo each other's.
template <class Params>
void unlock_shared_memory(void (*kernel)(Params), const Gpu& gpu) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  const int most = gpu.limits().shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  if (attributes.maxDynamicSharedSizeBytes != most) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  }
}

struct LaunchConfig : cudaLaunchConfig_t {
  LaunchConfig(const LaunchShape& shape, const Gpu& gpu) : cudaLaunchConfig_t{} {
    if (shape.blocks > INT32_MAX) fail(ErrorKind::kValue, "the input is too large for one launch");
    gridDim = {static_cast<unsigned>(shape.blocks), 1, 1};
    blockDim = {static_cast<unsigned>(shape.threads), 1, 1};
    dynamicSmemBytes = shape.shared_bytes;
    stream = static_cast<cudaStream_t>(gpu.stream());
    attrs = attributes;
    if (shape.cluster > 1) {
      attrs[numAttrs].id = cudaLaunchAttributeClusterDimension;
      attrs[numAttrs++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    }
    if (shape.starts_early) {
      attrs[numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attrs[numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

  cudaLaunchAttribute attributes[2]{};
};

// How many clusters of this shape the card runs at once. A cluster must lie within one group of
// multiprocessors, whose sizes differ from card to card, and a shared card may have room for none.
int resident_clusters(const void* kernel, const LaunchShape& shape, const Gpu& gpu);

inline constexpr int kLargestCluster = 8;

// Spreads a small grid over idle multiprocessors: each block becomes a cluster of up to `wanted`, a
// power of two, as long as the card still runs them all at once.
template <class Params>
LaunchShape spread_over_clusters(void (*kernel)(Params), const LaunchShape& shape, int wanted,
                                 const Gpu& gpu) {
  const GpuLimits limits = gpu.limits();
  for (int size = limits.has_clusters && shape.blocks > 0 ? wanted : 1; size > 1; size /= 2) {
    const LaunchShape spread{shape.blocks * size, shape.threads, shape.shared_bytes, size};
    if (spread.blocks <= limits.multiprocessors &&
        shape.blocks <= resident_clusters(reinterpret_cast<const void*>(kernel), spread, gpu)) {
      return spread;
    }
  }
  return shape;
}

// Does nothing for an empty grid. Over 48 KB of shared memory needs unlock_shared_memory first.
template <class Params>
void launch(void (*kernel)(Params), LaunchShape shape, const Gpu& gpu, const Params& params) {
  if (shape.blocks == 0) return;
  const LaunchConfig config(shape, gpu);
  check_cuda(cudaLaunchKernelEx(&config, kernel, params));
}

// A programmatic dependent launch: the kernel may start while the one before it is ending. Each of
// its threads must call wait_for_kernel_before, and touch no global memory until then. That holds
// for weights too, since the kernel before may be a framework's, and may write anything.
//
// No kernel of ours lets the next one start sooner than its own end, so a framework's kernel that
// follows sees no difference.
template <class Params>
void launch_early(void (*kernel)(Params), LaunchShape shape, const Gpu& gpu, const Params& params) {
  // The wait exists only in code for sm_90, as clusters do. Graphs can hold it from CUDA 12.3 on.
  shape.starts_early =
      CUDART_VERSION >= 12030 && gpu.limits().has_clusters && !plain_kernels_forced();
  launch(kernel, shape, gpu, params);
}

__device__ __forceinline__ int64_t grid_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

}  // namespace fd
