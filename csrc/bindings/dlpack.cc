// The module `dlpack`: the bindings that need no framework's headers, the table of ops, and
// settings.
#include "bindings/dlpack.h"

#include "bindings/dlpack_host.h"
#include "bindings/torch_host.h"
#include "cpu/products.h"
#include "cpu/runtime.h"
#include "cpu/threads.h"

namespace fd {
namespace {

py::list describe_parameters(std::string_view op) {
  py::list described;
  for (const Parameter& each : find_op(op).parameters) {
    const char* const scalars[] = {"", "bool", "int", "float"};
    described.append(py::make_tuple(each.name, each.takes_tensor,
                                    scalars[static_cast<int>(each.scalar)], each.takes_none,
                                    each.is_written));
  }
  return described;
}

// The outputs of a call without data. Here a tensor is a pair of a dtype's name and a shape.
py::list infer_outputs(std::string_view name, const py::tuple& values) {
  const Op& op = find_op(name);
  py::list outputs;
  try {
    std::vector<Arg> args;
    for (const Parameter& parameter : op.parameters) {
      const py::object value = values[args.size()];
      Arg& arg = args.emplace_back(
          Arg{.parameter = &parameter, .is_tensor = py::isinstance<py::tuple>(value)});
      if (!arg.is_tensor) {
        PythonHost::read_scalar(value, arg);
        continue;
      }
      const auto [dtype, shape] = value.cast<std::pair<std::string, Shape>>();
      const auto* known = std::ranges::find(kDTypeNames, dtype);
      if (known == std::end(kDTypeNames)) reject_dtype(arg, dtype);
      arg.dtype = static_cast<DType>(known - kDTypeNames);
      set_rank(arg, shape.size());
      std::ranges::copy(shape, arg.sizes);
    }
    for (const OutputSpec& spec : op.infer ? op.infer(args) : OutputSpecs{}) {
      outputs.append(py::make_tuple(name_of(spec.dtype), spec.shape));
    }
  } catch (const Error& error) {
    fail(error.kind, op.name, ": ", error.what());
  }
  return outputs;
}

}  // namespace

void bind_dlpack(py::module_& module) {
  bind_runtime(module);
  py::class_<DlpackBinding, Runtime>(module, "Binding", py::module_local())
      .def(py::init<const py::object&>())
      .def("call", &DlpackBinding::call);
  py::class_<TorchBinding, Runtime>(module, "TorchBinding", py::module_local())
      .def(py::init<const py::object&, const py::module_&>())
      .def("call", &TorchBinding::call)
      .def("call_if_plain", &TorchBinding::call_if_plain);
  module.def("op_names", [] {
    std::vector<std::string> names;
    for (const Op& op : all_ops()) names.push_back(op.name);
    return names;
  });
  module.def("first_form", [](std::string_view op) { return find_op(op).first_form; });
  module.def("parameters", describe_parameters);
  module.def("num_outputs", [](std::string_view op) { return find_op(op).outputs.size(); });
  module.def("infer", infer_outputs);
  module.def("supported_isas", supported_isas);
  module.def("active_isa", active_isa_name);
  module.def("set_active_isa", set_active_isa);
  module.def("has_bfloat16_products", [] { return active_products() >= Products::kBFloat16; });
  module.def("num_threads", num_threads);
  module.def("set_num_threads", set_num_threads);
}

}  // namespace fd

// Here, since a file of its own would compile all of pybind11 again for this line.
PYBIND11_MODULE(dlpack, module) { fd::bind_dlpack(module); }
