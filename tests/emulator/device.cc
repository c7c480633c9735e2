// The CUDA runtime calls that the product makes, with the limits that a real device enforces.
#include <cuda_runtime.h>

#include <map>

using namespace emulator;

namespace {

std::string last_error;

const Card& card() { return kCards[current_device()]; }

// Attributes that are set on one device do not hold on another.
Kernel& known(const void* kernel) {
  static std::map<const void*, Kernel> kernels[kNumDevices];
  return kernels[current_device()][kernel];
}

// See __launch_bounds__.
unsigned most_threads(const void* kernel) {
  constexpr uint8_t kNop = 0x90;
  unsigned warps = 0;
  while (static_cast<const uint8_t*>(kernel)[warps] == kNop) ++warps;
  return warps > 0 ? 32 * warps : 1024;
}

// All zeros if the launch does not have it.
auto attribute_of(const cudaLaunchConfig_t& config, cudaLaunchAttributeID id) {
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (config.attrs[i].id == id) return config.attrs[i].val;
  }
  return cudaLaunchAttribute{}.val;
}

unsigned cluster_of(const cudaLaunchConfig_t& config) {
  return std::max(attribute_of(config, cudaLaunchAttributeClusterDimension).clusterDim.x, 1u);
}

bool starts_early(const cudaLaunchConfig_t& config) {
  return attribute_of(config, cudaLaunchAttributeProgrammaticStreamSerialization)
      .programmaticStreamSerializationAllowed;
}

// An H100 is only sure to hold 64 blocks in clusters of 8.
int resident(int cluster) {
  if (cluster > (card().has_clusters ? settings.largest_cluster : 1)) return 0;
  return cluster == 8 ? 8 : card().multiprocessors / cluster;
}

// A context is the address of its card.
int get_context(const Card** context) {
  *context = settings.context ? &card() : nullptr;
  return 0;
}

int set_context(const Card* context) {
  settings.context = context ? std::optional<int>(context - kCards) : std::nullopt;
  return 0;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = settings.free_bytes;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  if (settings.is_capturing) return refuse("an allocation during a capture");
  *memory = allocate(bytes, kPinned);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  release(memory);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  if (ordinal < 0 || ordinal >= kNumDevices) return refuse("invalid device ordinal");
  settings.context = ordinal;
  counts.contexts |= 1 << ordinal;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = current_device();
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, int) {
  const std::map<std::string, void*> functions = {
      {"cuCtxGetCurrent", reinterpret_cast<void*>(get_context)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(set_context)}};
  *function = functions.at(name);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  const Card& card = kCards[ordinal];
  const int values[] = {card.multiprocessors, card.shared_bytes, settings.major};
  *value = values[attribute];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {cudaMemoryTypeUnregistered, nullptr};
  if (const Allocation* allocation = find_allocation(address, 1)) {
    *attributes = {allocation->stream ? cudaMemoryTypeDevice : cudaMemoryTypeHost, address};
  }
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = settings.is_capturing || resolve(stream).capture ? cudaStreamCaptureStatusActive
                                                             : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  if (settings.is_capturing || open_captures)
    return refuse("a stream cannot be waited for while it is captured");
  ++counts.syncs;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (open_captures) return refuse("copies in a graph are not emulated");
  bool uses_device = false;
  for (const void* address : {from, const_cast<const void*>(to)}) {
    const Allocation* allocation = find_allocation(address, 1);
    if (allocation == nullptr) continue;
    if (!find_allocation(address, bytes)) return refuse("a copy runs past its allocation");
    if (const char* reason = objection(*allocation, resolve(stream))) {
      return refuse(std::string("a copy of ") + reason);
    }
    uses_device |= allocation->stream != nullptr;
  }
  if (!uses_device) return refuse("a copy must read or write device memory");
  ++counts.copies;
  memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void* kernel,
                                           const cudaLaunchConfig_t* config) {
  if (!card().has_clusters) return refuse("the device has no clusters");
  const bool fits = static_cast<int>(config->dynamicSmemBytes) <= known(kernel).dynamic_limit();
  *count = fits ? resident(cluster_of(*config)) : 0;
  return cudaSuccess;
}

namespace emulator {

cudaError_t refuse(std::string reason) {
  last_error = std::move(reason);
  return cudaErrorLaunchFailure;
}

Stream& resolve(cudaStream_t stream) { return stream ? *stream : streams[current_device()][0]; }

cudaError_t get_attributes(cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = {static_cast<size_t>(known(kernel).static_bytes), known(kernel).dynamic_limit(),
                 settings.major < 8    ? 75
                 : card().has_clusters ? 90
                                       : 80};
  return cudaSuccess;
}

cudaError_t allow_dynamic_shared(const void* kernel, int bytes) {
  if (bytes + known(kernel).static_bytes > card().shared_bytes) {
    return refuse("the device has less shared memory");
  }
  known(kernel).allowed_bytes = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> body) {
  const Launch launch{config.gridDim.x,        config.blockDim.x,      cluster_of(config),
                      config.dynamicSmemBytes, resolve(config.stream), known(kernel),
                      std::move(body),         starts_early(config)};
  if (launch.starts_early && !card().has_clusters) {
    return refuse("code for sm_80 cannot wait for the kernel before");
  }
  if (launch.stream.device != current_device()) {
    return refuse("the stream is not of the current device");
  }
  if (launch.blocks == 0 || launch.blocks > INT32_MAX) return refuse("invalid grid size");
  if (launch.threads == 0 || launch.threads > 1024 || launch.threads % 32 != 0) {
    return refuse("invalid block size");
  }
  if (launch.threads > most_threads(kernel)) {
    return refuse("more threads than the kernel's launch bounds allow");
  }
  const int64_t at_once = resident(launch.cluster) * launch.cluster;
  if (at_once == 0 || launch.blocks % launch.cluster != 0) return refuse("invalid cluster size");
  if (launch.kernel.static_bytes > Kernel::kSharedBytesWithoutOptIn) {
    return refuse("more than 48 KB of static shared memory");
  }
  const int room =
      std::min(launch.kernel.dynamic_limit(), card().shared_bytes - launch.kernel.static_bytes);
  if (static_cast<int>(launch.shared_bytes) > room) {
    return refuse("no room for both the static and the dynamic shared memory");
  }
  if (launch.stream.capture) {
    launch.stream.capture->push_back([device = current_device(), launch](const Stream& stream) {
      if (stream.device != device) return std::string("the graph is of another device");
      return run_grid({launch.blocks, launch.threads, launch.cluster, launch.shared_bytes, stream,
                       launch.kernel, launch.body, launch.starts_early});
    });
    return cudaSuccess;
  }
  if (open_captures) return refuse("a launch on another stream would be missing from the graph");
  ++counts.launches;
  counts.early_launches += launch.starts_early;
  counts.blocks = std::max<int64_t>(counts.blocks, launch.blocks);
  counts.waves = std::max(counts.waves, (launch.blocks + at_once - 1) / at_once);
  std::string error = run_grid(launch);
  return error.empty() ? cudaSuccess : refuse(std::move(error));
}

}  // namespace emulator
