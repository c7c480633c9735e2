// The CUDA runtime calls that the product makes, with the limits that a real device enforces.
#include <cuda_runtime.h>

#include <map>

namespace {

constexpr int kSharedBytesWithoutOptIn = 48 << 10;
// The emulator learns a kernel's static shared memory only as it runs, and checks it then.
constexpr int kAssumedStaticBytes = 0;

std::string last_error;
std::map<const void*, int> dynamic_shared_limits;

cudaError_t refuse(std::string reason) {
  last_error = std::move(reason);
  return cudaErrorLaunchFailure;
}

int dynamic_shared_limit(const void* kernel) {
  return dynamic_shared_limits.try_emplace(kernel, kSharedBytesWithoutOptIn).first->second;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  if (!emulator::is_device_memory(from, bytes) || emulator::is_device_memory(to, 1)) {
    return refuse("a copy to the host must read device memory and write host memory");
  }
  memcpy(to, from, bytes);
  return cudaSuccess;
}

namespace emulator {

cudaError_t get_attributes(cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = {kAssumedStaticBytes, dynamic_shared_limit(kernel),
                 settings.has_clusters ? 90 : 80};
  return cudaSuccess;
}

cudaError_t allow_dynamic_shared(const void* kernel, int bytes) {
  if (bytes > settings.shared_bytes) return refuse("the device has less shared memory");
  dynamic_shared_limits[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> body) {
  const Launch launch{config.gridDim.x, config.blockDim.x,
                      config.numAttrs ? config.attrs->val.clusterDim.x : 1, config.dynamicSmemBytes,
                      std::move(body)};
  if (launch.blocks == 0 || launch.blocks > INT32_MAX) return refuse("invalid grid size");
  if (launch.threads == 0 || launch.threads > 1024 || launch.threads % 32 != 0) {
    return refuse("invalid block size");
  }
  if (launch.cluster > (settings.has_clusters ? 8 : 1) || launch.blocks % launch.cluster != 0) {
    return refuse("invalid cluster size");
  }
  if (launch.shared_bytes > static_cast<size_t>(dynamic_shared_limit(kernel))) {
    return refuse("too much dynamic shared memory");
  }
  ++counts.launches;
  counts.blocks = std::max<int64_t>(counts.blocks, launch.blocks);
  std::string error = run_grid(launch);
  return error.empty() ? cudaSuccess : refuse(std::move(error));
}

}  // namespace emulator
