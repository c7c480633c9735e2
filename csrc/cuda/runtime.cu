#include "cuda/runtime.h"

#include "cuda/launch.cuh"

namespace fd {
namespace {

// Never launched: it shows which architecture's code this build runs on the card.
__global__ void probe_kernel(int) {}

}  // namespace

Gpu::Gpu(int ordinal, Host& host) : host_(host), ordinal_(ordinal), stream_(host.stream()) {
  check_cuda(cudaGetDevice(&previous_ordinal_));
  if (ordinal_ != previous_ordinal_) check_cuda(cudaSetDevice(ordinal_));
}

Gpu::~Gpu() {
  if (ordinal_ != previous_ordinal_) cudaSetDevice(previous_ordinal_);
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
    known_ordinal = ordinal_;
  }
  return limits;
}

bool Gpu::is_capturing() const {
  cudaStreamCaptureStatus status;
  check_cuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream_), &status));
  return status != cudaStreamCaptureStatusNone;
}

void Gpu::copy_to_host(void* to, const void* from, int64_t bytes) const {
  if (is_capturing()) {
    fail(ErrorKind::kValue, "this call reads device data on the host, which a CUDA graph cannot ",
         "capture. Give its output size, keep its flags on the GPU, and unset ",
         "FASTDEPLOY_CHECK_INPUTS");
  }
  const auto stream = static_cast<cudaStream_t>(stream_);
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream));
  check_cuda(cudaStreamSynchronize(stream));
}

}  // namespace fd
