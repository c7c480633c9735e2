// What a model's runner needs besides the ops: programs, graphs, copies and pinned memory. With
// these here, a framework supplies nothing that only a GPU could test but arrays and a product.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "bindings/python.h"
#include "core/alarm.h"
#include "core/program.h"
#include "cuda/runtime.h"

namespace fd {
namespace {

Tensor read(PythonHost& host, py::handle value) {
  static constexpr Parameter kValue = tensor("a tensor");
  Arg arg{.parameter = &kValue};
  if (!host.read_tensor(value, arg)) {
    fail(ErrorKind::kType, "expected the model's kind of tensor, got ",
         Py_TYPE(value.ptr())->tp_name);
  }
  return arg;
}

std::vector<Tensor> read_all(PythonHost& host, const py::tuple& values) {
  std::vector<Tensor> tensors;
  for (const py::handle value : values) tensors.push_back(read(host, value));
  return tensors;
}

// `steps` has an op's name and its values for each. A tensor is there as a tuple of its Source.
Program record(const Runtime& runtime, const py::tuple& kept, int num_inputs, const py::list& steps,
               const std::vector<int>& results) {
  Program program(kept.empty() ? std::vector<Tensor>() : read_all(*runtime.host(kept[0]), kept),
                  num_inputs);
  for (const py::handle step : steps) {
    const auto [name, values] = step.cast<std::pair<std::string, py::tuple>>();
    const Op& op = find_op(name);
    std::vector<Arg> args;
    std::vector<Program::Source> sources(op.parameters.size());
    for (const Parameter& parameter : op.parameters) {
      const py::object value = values[args.size()];
      auto& [number, first, shape] = sources[args.size()];
      Arg& arg = args.emplace_back(
          Arg{.parameter = &parameter, .is_tensor = py::isinstance<py::tuple>(value)});
      if (arg.is_tensor) {
        std::tie(number, first, shape) =
            value.cast<std::tuple<int, int64_t, std::optional<Shape>>>();
      } else {
        PythonHost::read_scalar(value, arg);
      }
    }
    program.add(op, std::move(args), std::move(sources));
  }
  for (const int value : results) program.give_out(value);
  return program;
}

// A program's inputs and the memory of its run, on the device of the first input.
class Execution {
 public:
  Execution(const Runtime& runtime, const Program& program, const py::tuple& inputs)
      : program_(program),
        held_(inputs),
        host_(runtime.host(inputs[0])),
        inputs_(read_all(*host_, inputs)),
        workspace_(*host_, inputs_[0].device) {}

  py::list run() {
    if (workspace_.device.is_cpu()) {
      program_.run(inputs_, workspace_, nullptr);
    } else {
      program_.run(inputs_, workspace_, gpu().stream());
    }
    return host_->outputs();
  }

  // After `run`, whose memory and results the graph takes over.
  void capture() {
    graph_.emplace(gpu(), [&](void* stream) { program_.run(inputs_, workspace_, stream); });
  }

  void replay() {
    const Gpu current = gpu();
    raise_reported(current);
    graph_.value().launch(current);
  }

 private:
  Gpu gpu() const { return Gpu(workspace_.device.gpu, *host_); }

  const Program& program_;
  const py::tuple held_;
  const std::unique_ptr<PythonHost> host_;
  const std::vector<Tensor> inputs_;
  Workspace workspace_;
  std::optional<Graph> graph_;
};

struct Bytes {
  void* data;
  int64_t size;
  Device device;
};

Bytes bytes_of(PythonHost& host, py::handle value) {
  if (py::isinstance<py::array>(value)) {
    const auto array = py::reinterpret_borrow<py::array>(value);
    if (array.flags() & py::array::c_style)
      return {const_cast<void*>(array.data()), array.nbytes()};
  } else if (const Tensor tensor = read(host, value); tensor.is_contiguous()) {
    return {tensor.data, tensor.numel() * size_of(tensor.dtype), tensor.device};
  }
  fail(ErrorKind::kValue, "only contiguous tensors can be copied");
}

// All that the stream's kernels report is known once they have ended.
void wait(const Gpu& gpu) {
  const py::gil_scoped_release others_may_run;
  gpu.wait();
  raise_reported(gpu);
}

// Copies `source` to the start of `target`. One of them may be a NumPy array. A copy to a GPU need
// not have ended on return, so a pinned source must stay as it is until the next copy back.
void copy(const Runtime& runtime, py::handle target, py::handle source) {
  const auto host = runtime.host(py::isinstance<py::array>(target) ? source : target);
  const Bytes to = bytes_of(*host, target), from = bytes_of(*host, source);
  if (from.size > to.size) fail(ErrorKind::kValue, from.size, " bytes do not fit in ", to.size);
  if (from.size == 0) return;
  if (to.device.is_cpu() && from.device.is_cpu())
    return void(memcpy(to.data, from.data, from.size));
  const Gpu gpu(greater(to.device.gpu, from.device.gpu), *host);
  gpu.copy(to.data, from.data, from.size);
  if (to.device.is_cpu()) wait(gpu);
}

// Makes a method of `function(gpu, ...)`, for the GPU of a tensor.
template <class Result, class... Rest>
auto on_gpu(Result (*function)(const Gpu&, Rest...)) {
  return [function](const Runtime& runtime, py::handle like, Rest... rest) {
    const auto host = runtime.host(like);
    const Device device = read(*host, like).device;
    if (device.is_cpu()) fail(ErrorKind::kValue, "the tensor must be on a GPU");
    return function(Gpu(device.gpu, *host), rest...);
  };
}

py::array pinned(const Gpu& gpu, int64_t count) {
  auto memory = std::make_unique<std::shared_ptr<void>>(gpu.pinned(count * sizeof(int64_t)));
  const py::capsule owner(
      memory.get(), +[](void* held) { delete static_cast<std::shared_ptr<void>*>(held); });
  return py::array_t<int64_t>(count, static_cast<int64_t*>(memory.release()->get()), owner);
}

}  // namespace

void bind_runtime(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PythonHost::set_error(error);
    }
  });
  py::class_<Program>(module, "Program", py::module_local());
  py::class_<Execution>(module, "Execution", py::module_local())
      .def("run", &Execution::run)
      .def("capture", &Execution::capture)
      .def("replay", &Execution::replay);
  py::class_<Runtime>(module, "Runtime", py::module_local())
      .def("record", record, py::keep_alive<0, 2>())
      .def("run", [](const Runtime& runtime, const Program& program,
                     const py::tuple& inputs) { return Execution(runtime, program, inputs).run(); })
      .def(
          "prepare",
          [](const Runtime& runtime, const Program& program, const py::tuple& inputs) {
            return std::make_unique<Execution>(runtime, program, inputs);
          },
          py::keep_alive<0, 2>())
      .def("copy", copy)
      .def("wait", on_gpu(wait))
      .def("pinned", on_gpu(pinned))
      .def("free_bytes", on_gpu(+[](const Gpu& gpu) { return gpu.free_bytes(); }))
      .def("has_bfloat16", on_gpu(+[](const Gpu& gpu) { return gpu.limits().has_bfloat16; }));
}

}  // namespace fd
