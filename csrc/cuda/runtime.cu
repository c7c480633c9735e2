#include "cuda/runtime.h"

#include <atomic>
#include <map>
#include <tuple>

#include "cuda/launch.cuh"

namespace fd {
namespace {

// Never launched: it shows which architecture's code this build runs on the card.
__global__ void probe_kernel(int) {}

// Looked up, and not linked, so that the library loads on a machine with no driver.
template <class Argument>
auto driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 13000
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
#else
  check_cuda(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
  return reinterpret_cast<int (*)(Argument)>(function);
}

// A thread with no context reports device 0. Going back there with cudaSetDevice would make a
// context, which takes hundreds of megabytes of another process's card. So contexts are restored.
struct Contexts {
  int (*get_current)(void**) = driver_function<void**>("cuCtxGetCurrent");
  int (*set_current)(void*) = driver_function<void*>("cuCtxSetCurrent");
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

// A page holds the flags of all GPUs. It is never freed, since a graph may keep their addresses.
constexpr int kNumFlags = 1024;

uint32_t* allocate_flags() {
  // Another thread may be capturing in the mode that forbids this to all threads but relaxed ones.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check_cuda(cudaThreadExchangeStreamCaptureMode(&mode));
  void* flags = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&flags, kNumFlags * sizeof(uint32_t), cudaHostAllocPortable);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check_cuda(status);
  memset(flags, 0, kNumFlags * sizeof(uint32_t));
  return static_cast<uint32_t*>(flags);
}

}  // namespace

CurrentDevice::CurrentDevice(int ordinal) {
  int current = -1;
  contexts().get_current(&previous_context_);
  if (previous_context_ != nullptr) check_cuda(cudaGetDevice(&current));
  has_switched_ = current != ordinal;
  if (has_switched_) check_cuda(cudaSetDevice(ordinal));
}

CurrentDevice::~CurrentDevice() {
  if (has_switched_) contexts().set_current(previous_context_);
}

GpuLimits Gpu::limits() const {
  thread_local int known_ordinal = -1;
  thread_local GpuLimits limits;
  if (known_ordinal != ordinal_) {
    cudaFuncAttributes probe;
    check_cuda(cudaFuncGetAttributes(&probe, probe_kernel));
    check_cuda(
        cudaDeviceGetAttribute(&limits.multiprocessors, cudaDevAttrMultiProcessorCount, ordinal_));
    check_cuda(cudaDeviceGetAttribute(&limits.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                      ordinal_));
    // Code for an older architecture has no cluster instructions, whatever card runs it.
    limits.has_clusters = probe.ptxVersion >= 90;
    limits.has_tensor_cores = probe.ptxVersion >= 80;
    int major;
    check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal_));
    limits.has_bfloat16 = major >= 8;
    known_ordinal = ordinal_;
  }
  return limits;
}

bool Gpu::is_capturing() const {
  cudaStreamCaptureStatus status;
  check_cuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream_), &status));
  return status != cudaStreamCaptureStatusNone;
}

bool Gpu::can_reach(const void* host_memory) const {
  cudaPointerAttributes attributes;
  check_cuda(cudaPointerGetAttributes(&attributes, host_memory));
  return attributes.type == cudaMemoryTypeHost && attributes.devicePointer == host_memory;
}

int64_t Gpu::free_bytes() const {
  size_t free, total;
  check_cuda(cudaMemGetInfo(&free, &total));
  return static_cast<int64_t>(free);
}

std::shared_ptr<void> Gpu::pinned(int64_t bytes) const {
  void* memory;
  check_cuda(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable));
  return {memory, cudaFreeHost};
}

uint32_t* Gpu::flag() const {
  static std::atomic<bool> are_made = false;
  if (!are_made.load(std::memory_order_relaxed) && is_capturing()) return nullptr;
  static uint32_t* const flags = allocate_flags();
  are_made.store(true, std::memory_order_relaxed);
  return flags + ordinal_ % kNumFlags;
}

void Gpu::copy(void* to, const void* from, int64_t bytes) const {
  check_cuda(
      cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream_)));
}

void Gpu::wait() const { check_cuda(cudaStreamSynchronize(static_cast<cudaStream_t>(stream_))); }

void Gpu::copy_to_host(void* to, const void* from, int64_t bytes) const {
  if (is_capturing()) {
    fail(ErrorKind::kValue, "this call reads device data on the host, which a CUDA graph cannot ",
         "capture. Give its output size, keep its flags on the GPU, and unset ",
         "FASTDEPLOY_CHECK_INPUTS");
  }
  copy(to, from, bytes);
  wait();
}

int resident_clusters(const void* kernel, const LaunchShape& shape, const Gpu& gpu) {
  // Asking costs more than a launch, and a model asks about the same few shapes at every step.
  thread_local std::map<std::tuple<const void*, int, int, int, int>, int> known;
  const std::tuple key(kernel, gpu.ordinal(), shape.threads, shape.shared_bytes, shape.cluster);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  int count;
  const LaunchConfig config(shape, gpu);
  check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel, &config));
  return known[key] = count;
}

}  // namespace fd
