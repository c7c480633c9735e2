// The DLPack binding over the emulated kernels, and the emulator's own controls.
#include <cuda_runtime.h>
#include <pybind11/stl.h>

#include "bindings/dlpack.h"
#include "bindings/dlpack_abi.h"
#include "emulator.h"

namespace py = pybind11;

namespace emulator {
namespace {

struct Memory {
  Memory(py::ssize_t size, int device)
      : data(static_cast<uint8_t*>(allocate(size, device))), size(size) {}
  Memory(const Memory&) = delete;
  ~Memory() { release(data); }

  uint8_t* data;
  py::ssize_t size;
};

// A graph that a framework captures on its current stream.
struct FrameworkGraph {
  explicit FrameworkGraph(int device) : stream(streams[device][settings.stream]) {}

  void begin() { stream.capture = &nodes; }
  void end() { stream.capture = nullptr; }

  void replay() {
    if (cudaGraphLaunch(&nodes, &stream) != cudaSuccess) {
      throw std::runtime_error(cudaGetErrorString(cudaErrorLaunchFailure));
    }
  }

  Stream& stream;
  Graph nodes;
};

struct Exported {
  fd::dlpack::Tensor tensor;
  std::vector<int64_t> sizes, strides;
};

// A negative `gpu` is the CPU.
py::capsule to_capsule(uintptr_t address, int dtype, std::vector<int64_t> sizes,
                       std::vector<int64_t> strides, int gpu) {
  auto* exported = new Exported{{}, std::move(sizes), std::move(strides)};
  exported->tensor = {.data = reinterpret_cast<char*>(address),
                      .device_type = gpu < 0 ? fd::dlpack::kCpu : fd::dlpack::kCuda,
                      .device_id = gpu,
                      .rank = static_cast<int32_t>(exported->sizes.size()),
                      .element = fd::dlpack::kElementTypes[dtype],
                      .sizes = exported->sizes.data(),
                      .strides = exported->strides.data()};
  return py::capsule(
      exported, fd::dlpack::kCapsuleName,
      +[](void* pointer) { delete static_cast<Exported*>(pointer); });
}

}  // namespace
}  // namespace emulator

PYBIND11_MODULE(fastdeploy_emulator, module) {
  using namespace emulator;
  fd::bind_dlpack(module);
  module.def("to_capsule", to_capsule);
  py::class_<Memory>(module, "Memory", py::buffer_protocol())
      .def(py::init<py::ssize_t, int>())
      .def_buffer([](Memory& memory) { return py::buffer_info(memory.data, memory.size); });
  py::class_<FrameworkGraph>(module, "Graph")
      .def(py::init<int>())
      .def("begin", &FrameworkGraph::begin)
      .def("end", &FrameworkGraph::end)
      .def("replay", &FrameworkGraph::replay);
  py::class_<Settings>(module, "Settings")
      .def_readwrite("context", &Settings::context)
      .def_readwrite("stream", &Settings::stream)
      .def_readwrite("largest_cluster", &Settings::largest_cluster)
      .def_readwrite("is_capturing", &Settings::is_capturing)
      .def_readwrite("free_bytes", &Settings::free_bytes)
      .def_readwrite("major", &Settings::major)
      .def_readwrite("seed", &Settings::seed);
  module.attr("settings") = py::cast(&settings, py::return_value_policy::reference);
  module.attr("PINNED") = kPinned;
  // As Paddle does, it answers for the current device.
  module.def("current_stream", [] {
    return reinterpret_cast<uintptr_t>(&streams[current_device()][settings.stream]);
  });
  module.def("take_counts", [] {
    const Counts taken = std::exchange(counts, {});
    return std::map<std::string, int64_t>{{"launches", taken.launches},
                                          {"graph_launches", taken.graph_launches},
                                          {"copies", taken.copies},
                                          {"allocations", taken.allocations},
                                          {"syncs", taken.syncs},
                                          {"loaded_bytes", taken.loaded_bytes},
                                          {"stored_bytes", taken.stored_bytes},
                                          {"early_launches", taken.early_launches},
                                          {"products", taken.products},
                                          {"bank_conflicts", taken.bank_conflicts},
                                          {"contexts", taken.contexts},
                                          {"blocks", taken.blocks},
                                          {"waves", taken.waves},
                                          {"barriers", taken.barriers}};
  });
}
