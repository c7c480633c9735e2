// Ops on Paddle's eager tensors. This skips the custom-op machinery, which triples the cost of a
// small call, holds the interpreter, and copies strided inputs, losing writes made in place.
#include "bindings/paddle_tensor.h"
#include "bindings/python.h"
#include "paddle/utils/pybind.h"

// This leaves out a file of further methods, which the wheel of Paddle 2.6 lacks.
#define PADDLE_WITH_CUSTOM_KERNEL
#include "paddle/phi/core/dense_tensor.h"
#undef PADDLE_WITH_CUSTOM_KERNEL

namespace fd {
namespace {

class EagerHost final : public PaddleHost<PythonHost> {
 public:
  py::list outputs() override {
    py::list outputs;
    for (const paddle::Tensor& output : new_outputs_) {
      outputs.append(py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(output)));
    }
    return outputs;
  }

  bool read_tensor(py::handle value, Arg& arg) override {
    if (!paddle::pybind::PyCheckTensor(value.ptr())) return false;
    paddle::Tensor& source = reinterpret_cast<paddle::pybind::TensorObject*>(value.ptr())->tensor;
    read(source, arg);
    // Autograd must learn that a value it saved is about to change.
    if (arg.parameter->is_written) source.bump_inplace_version();
    return true;
  }
};

struct PaddleRuntime final : Runtime {
  std::unique_ptr<PythonHost> host(py::handle) const override {
    return std::make_unique<EagerHost>();
  }
};

// Splits an op's values into its custom op's inputs and attributes, in Paddle's order. Also returns
// the places and names of the inputs that it writes, and the number of its own outputs.
py::tuple split(std::string_view name, const py::tuple& values, const py::object& tensor_types) {
  py::list inputs, attributes;
  py::dict written;
  try {
    const Op& op = find_op(name);
    for (size_t i = 0; i < op.parameters.size(); ++i) {
      const Parameter& parameter = op.parameters[i];
      Arg arg{.parameter = &parameter};
      arg.is_tensor = parameter.takes_tensor && py::isinstance(values[i], tensor_types);
      if (!arg.is_tensor) PythonHost::read_scalar(values[i], arg);
      if (parameter.is_written && arg.is_tensor) written[py::int_(inputs.size())] = parameter.name;
      if (parameter.takes_tensor) inputs.append(arg.is_tensor ? values[i] : py::object(py::none()));
      if (parameter.scalar == Parameter::Scalar::kReal) attributes.append(arg.real);
      if (parameter.scalar == Parameter::Scalar::kInteger) attributes.append(arg.integer);
      if (parameter.scalar == Parameter::Scalar::kBool) attributes.append(arg.integer != 0);
    }
    return py::make_tuple(inputs, attributes, written, op.outputs.size());
  } catch (const Error& error) {
    PythonHost::raise(Error(error.kind, std::string(name) + ": " + error.what()));
  }
}

// In Paddle 2.6 the accessor of a tensor's memory is among the methods that are left out above.
struct Memory : phi::DenseTensor {
  static long count_users(const phi::TensorBase& dense) {
    return (static_cast<const phi::DenseTensor&>(dense).*&Memory::holder_).use_count();
  }
};

// Whether nothing but this entry of a dict reaches a tensor: no other name, view or export of it.
bool is_unshared(const py::dict& holder, const py::str& key) {
  PyObject* const object = PyDict_GetItem(holder.ptr(), key.ptr());
  if (object == nullptr || Py_REFCNT(object) != 1 || !paddle::pybind::PyCheckTensor(object))
    return false;
  const paddle::Tensor& tensor = reinterpret_cast<paddle::pybind::TensorObject*>(object)->tensor;
  return tensor.is_dense_tensor() && tensor.impl().use_count() == 1 &&
         Memory::count_users(*tensor.impl()) <= 1;
}

}  // namespace
}  // namespace fd

PYBIND11_MODULE(paddle_ops, module) {
  fd::define_custom_ops();
  module.def("call", [](std::string_view op, const pybind11::tuple& values) {
    return fd::EagerHost().call(op, values);
  });
  fd::bind_runtime(module);
  module.attr("runtime") = std::unique_ptr<fd::Runtime>(new fd::PaddleRuntime);
  module.def("is_unshared", fd::is_unshared);
  module.def("custom_op_name", fd::custom_op_name);
  module.def("split", fd::split);
}
