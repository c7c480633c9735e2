// Stands in for CUDA's header: the part of the language and runtime that the product uses.
#pragma once

#include <cmath>
#include <cstring>

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
// A kernel is known only by its address, so its code starts with a NOP for each warp it may have.
#define __launch_bounds__(threads, ...) __attribute__((patchable_function_entry((threads) / 32)))
#define CUDART_VERSION 13000

inline const emulator::Index &threadIdx = emulator::thread_idx, &blockIdx = emulator::block_idx,
                             &blockDim = emulator::block_dim, &gridDim = emulator::grid_dim;

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(false, line); }

inline int __syncthreads_count(bool vote, int line = __builtin_LINE()) {
  return emulator::block_barrier(vote, line);
}

inline int __syncthreads_or(bool vote, int line = __builtin_LINE()) {
  return __syncthreads_count(vote, line) > 0;
}

inline const uint64_t* exchange_among(unsigned lanes, uint64_t value) {
  if (lanes != 0xffffffff) emulator::trap("only whole warps are emulated");
  return emulator::warp_exchange(value);
}

inline void __syncwarp(unsigned lanes = 0xffffffff) { exchange_among(lanes, 0); }

inline uint32_t __shfl_sync(unsigned lanes, uint32_t value, int source) {
  return static_cast<uint32_t>(exchange_among(lanes, value)[source & 31]);
}

inline unsigned __ballot_sync(unsigned lanes, bool vote) {
  const uint64_t* votes = exchange_among(lanes, vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= static_cast<unsigned>(votes[lane]) << lane;
  return ballot;
}

#define EMULATED_ATOMIC(name, result)                 \
  template <class T>                                  \
  T name(T* address, std::type_identity_t<T> value) { \
    emulator::maybe_yield();                          \
    const T old = *address;                           \
    *address = result;                                \
    return old;                                       \
  }
EMULATED_ATOMIC(atomicAdd, old + value)
EMULATED_ATOMIC(atomicOr, old | value)
EMULATED_ATOMIC(atomicMin, old < value ? old : value)
EMULATED_ATOMIC(atomicMax, old > value ? old : value)

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrComputeCapabilityMajor
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID {
  cudaLaunchAttributeClusterDimension,
  cudaLaunchAttributeProgrammaticStreamSerialization
};
enum cudaMemcpyKind { cudaMemcpyDefault };
enum cudaStreamCaptureMode { cudaStreamCaptureModeThreadLocal, cudaStreamCaptureModeRelaxed };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeHost, cudaMemoryTypeDevice };
enum { cudaEnableDefault, cudaHostAllocPortable, cudaStreamNonBlocking };
using cudaStream_t = emulator::Stream*;
using cudaGraph_t = emulator::Graph*;
using cudaGraphExec_t = emulator::Graph*;

struct cudaPointerAttributes {
  cudaMemoryType type;
  const void* devicePointer;
};

struct dim3 {
  unsigned x, y, z;
};

struct cudaFuncAttributes {
  size_t sharedSizeBytes;
  int maxDynamicSharedSizeBytes, ptxVersion;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    dim3 clusterDim;
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulator {
cudaError_t refuse(std::string reason);
Stream& resolve(cudaStream_t stream);
cudaError_t get_attributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t allow_dynamic_shared(const void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> body);
}  // namespace emulator

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaGetLastError();
cudaError_t cudaMemGetInfo(size_t* free, size_t* total);
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned);
cudaError_t cudaFreeHost(void* memory);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long);
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable);
cudaError_t cudaSetDevice(int ordinal);
cudaError_t cudaGetDevice(int* ordinal);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, int);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address);
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void* kernel,
                                           const cudaLaunchConfig_t* config);

template <class Params>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)(Params)) {
  return emulator::get_attributes(attributes, reinterpret_cast<const void*>(kernel));
}

template <class Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params), cudaFuncAttribute, int bytes) {
  return emulator::allow_dynamic_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  static_assert(sizeof(Params) <= 4096, "the limit on a kernel's parameters");
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel), [=] { kernel(params); });
}
