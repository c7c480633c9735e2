// What PyTorch's tensors need beyond DLPack. It goes through their Python methods, so one build
// serves every release of PyTorch. It is in C++ because it runs for each tensor of each call.
#pragma once

#include "bindings/dlpack_host.h"

namespace fd {

class TorchBinding final : public Runtime {
 public:
  TorchBinding(const py::object& description, const py::module_& torch)
      : framework_(description),
        parameter_type_(torch.attr("nn").attr("Parameter")),
        is_grad_enabled_(torch.attr("is_grad_enabled")),
        increment_version_(torch.attr("_C").attr("_increment_version")),
        nbytes_(torch.attr("UntypedStorage").attr("nbytes")) {}

  // As a kernel of PyTorch's dispatcher, which has dealt with autograd and subclasses.
  py::list call(std::string_view op, const py::tuple& values) const {
    return TorchHost(*this, values, false).call(op, values);
  }

  // In place of the dispatcher. It returns None, having done nothing, if a tensor needs that.
  py::object call_if_plain(std::string_view op, const py::tuple& values) const {
    try {
      TorchHost host(*this, values, true);
      const py::list outputs = host.call(op, values);
      // Autograd must learn that a value it saved has changed.
      if (!host.written.empty()) ask(increment_version_, host.written);
      return outputs;
    } catch (const NotPlain&) {
      return py::none();
    }
  }

  // A model's tensors are our own, and so all plain.
  std::unique_ptr<PythonHost> host(py::handle like) const override {
    return std::make_unique<DlpackHost>(framework_, like);
  }

 private:
  struct NotPlain {};

  struct TorchHost final : DlpackHost {
    TorchHost(const TorchBinding& binding, const py::tuple& values, bool needs_plain)
        : DlpackHost(binding.framework_, PyTuple_GetItem(values.ptr(), 0)),
          binding(binding),
          needs_plain(needs_plain) {}

    bool read_tensor(py::handle value, Arg& arg) override {
      if (!py::isinstance(value, binding.framework_.array_type)) return false;
      if (needs_plain && !binding.is_its_memory(value)) throw NotPlain{};
      try {
        read_array(value, arg);
        binding.check_storage(value, arg);
      } catch (const py::error_already_set& error) {
        const std::string cause = py::str(error.value());
        fail(ErrorKind::kType, arg.name(),
             " must be a dense tensor with memory of its own: ", cause.substr(0, cause.find('\n')));
      }
      if (needs_plain && kFloats.has(arg.dtype) && binding.needs_gradient(value)) throw NotPlain{};
      if (arg.parameter->is_written) written.append(value);
      return true;
    }

    const TorchBinding& binding;
    const bool needs_plain;
    py::list written;
  };

  // Methods are looked up once, and called without the tuple that pybind11 would make.
  static py::object ask(const py::object& method, py::handle object) {
    PyObject* const answer = PyObject_CallOneArg(method.ptr(), object.ptr());
    if (answer == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(answer);
  }

  // A subclass may have no memory, and a negated view has that of its opposite.
  bool is_its_memory(py::handle tensor) const {
    const py::handle type = py::type::handle_of(tensor);
    return (type.is(framework_.array_type) || type.is(parameter_type_)) &&
           ask(is_neg_, tensor).ptr() == Py_False;
  }

  bool needs_gradient(py::handle tensor) const {
    return tensor.attr(requires_grad_).ptr() == Py_True && is_grad_enabled_().cast<bool>();
  }

  // Sharding libraries free a tensor's storage and leave its shape.
  void check_storage(py::handle tensor, const Arg& arg) const {
    if (arg.numel() == 0) return;
    const int64_t held = PyLong_AsLongLong(ask(nbytes_, ask(untyped_storage_, tensor)).ptr());
    const int64_t offset = PyLong_AsLongLong(ask(storage_offset_, tensor).ptr());
    const int64_t needed = offset * size_of(arg.dtype) + arg.byte_span().second;
    if (held < needed || arg.data == nullptr) {
      fail(ErrorKind::kType, arg.name(), " needs ", needed,
           " bytes, but its storage has been freed or cut to ", arg.data ? held : 0);
    }
  }

  const Framework framework_;
  const py::object parameter_type_, is_grad_enabled_, increment_version_, nbytes_;
  const py::object is_neg_ = framework_.array_type.attr("is_neg");
  const py::object untyped_storage_ = framework_.array_type.attr("untyped_storage");
  const py::object storage_offset_ = framework_.array_type.attr("storage_offset");
  const py::object requires_grad_ =
      py::reinterpret_steal<py::object>(PyUnicode_InternFromString("requires_grad"));
};

}  // namespace fd
