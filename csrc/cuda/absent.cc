// Takes the place of runtime.cu in a build without nvcc. No Gpu can be made there.
#include "core/error.h"
#include "cuda/runtime.h"

namespace fd {

CurrentDevice::CurrentDevice(int) {
  fail(ErrorKind::kRuntime, "the tensors are on a GPU, but fastdeploy-ops was built without CUDA. ",
       "Put nvcc on PATH, and in the source folder run: FASTDEPLOY_CUDA=ON pip install ",
       "--force-reinstall --no-deps .");
}

CurrentDevice::~CurrentDevice() = default;
bool Gpu::is_capturing() const { __builtin_trap(); }
bool Gpu::can_reach(const void*) const { __builtin_trap(); }
GpuLimits Gpu::limits() const { __builtin_trap(); }
int64_t Gpu::free_bytes() const { __builtin_trap(); }
std::shared_ptr<void> Gpu::pinned(int64_t) const { __builtin_trap(); }
uint32_t* Gpu::flag() const { __builtin_trap(); }
void Gpu::copy(void*, const void*, int64_t) const { __builtin_trap(); }
void Gpu::wait() const { __builtin_trap(); }
void Gpu::copy_to_host(void*, const void*, int64_t) const { __builtin_trap(); }
Graph::Graph(const Gpu&, const std::function<void(void*)>&) { __builtin_trap(); }
void Graph::launch(const Gpu&) const { __builtin_trap(); }

}  // namespace fd
