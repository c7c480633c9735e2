// Calling an op from Python, whatever framework its tensors belong to.
#pragma once

#include <pybind11/pybind11.h>

#include <cfloat>
#include <cmath>

#include "core/error.h"
#include "core/op.h"

namespace fd {

namespace py = pybind11;

class PythonHost : public Host {
 public:
  virtual ~PythonHost() = default;

  // Runs the op on these values, one for each parameter, and returns its outputs.
  py::list call(std::string_view name, const py::tuple& values) {
    try {
      const Op& op = find_op(name);
      Arg args[kMostParameters];
      read_args(op, values, args);
      run_op(op, {args, op.parameters.size()}, *this);
      return outputs();
    } catch (const Error& error) {
      raise(error);
    }
  }

  // Fills in `arg` if `value` is one of the framework's tensors, and says whether it was.
  virtual bool read_tensor(py::handle value, Arg& arg) = 0;
  // What `allocate_output` has made.
  virtual py::list outputs() = 0;

  static void set_error(const Error& error) {
    PyObject* const types[] = {PyExc_TypeError, PyExc_ValueError, PyExc_RuntimeError};
    PyErr_SetString(types[static_cast<int>(error.kind)], error.what());
  }

  [[noreturn]] static void raise(const Error& error) {
    set_error(error);
    throw py::error_already_set();
  }

  void release_interpreter() override { thread_state_ = PyEval_SaveThread(); }
  void acquire_interpreter() override { PyEval_RestoreThread(thread_state_); }

  void check_signals() override {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

  // Reads a value that is no tensor: None or a number.
  static void read_scalar(py::handle value, Arg& arg) {
    using Scalar = Parameter::Scalar;
    const Parameter& parameter = *arg.parameter;
    if (value.is_none() && parameter.takes_none) return;
    // Tensors of other frameworks convert to numbers too, and would do so silently.
    const bool is_number =
        PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr()) || !py::hasattr(value, "__len__");
    if (is_number && parameter.scalar == Scalar::kReal) {
      const double real = PyFloat_AsDouble(value.ptr());
      arg.real = std::abs(real) > FLT_MAX ? std::copysign(kInfinity, real) : real;
      if (!PyErr_Occurred()) return;
    } else if (is_number && parameter.scalar == Scalar::kInteger) {
      int overflow = 0;
      arg.integer = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
      if (overflow || arg.integer == kNone) {
        arg.reject("must lie strictly between -2^63 and 2^63, got ", std::string(py::str(value)));
      }
      if (!PyErr_Occurred()) return;
    } else if (is_number && parameter.scalar == Scalar::kBool) {
      if (py::detail::make_caster<bool> flag; !value.is_none() && flag.load(value, true)) {
        arg.integer = static_cast<bool>(flag);
        return;
      }
    }
    PyErr_Clear();
    const char* const scalars[] = {"", "a bool", "an int", "a float"};
    const char* scalar = scalars[static_cast<int>(parameter.scalar)];
    fail(ErrorKind::kType, arg.name(), " must be ", scalar,
         parameter.takes_tensor && *scalar ? " or " : "",
         parameter.takes_tensor ? "a tensor of the same framework as the others" : "", ", got ",
         Py_TYPE(value.ptr())->tp_name);
  }

 private:
  void read_args(const Op& op, const py::tuple& values, Arg* args) {
    if (values.size() != op.parameters.size()) {
      fail(ErrorKind::kRuntime, op.name, " was compiled with ", op.parameters.size(),
           " parameters but given ", values.size(), ". Reinstall fastdeploy-ops");
    }
    try {
      for (size_t i = 0; i < op.parameters.size(); ++i) {
        Arg& arg = args[i];
        const py::handle value = PyTuple_GET_ITEM(values.ptr(), i);
        arg.parameter = &op.parameters[i];
        const bool is_plain =
            value.is_none() || PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr());
        arg.is_tensor = !is_plain && arg.parameter->takes_tensor && read_tensor(value, arg);
        if (!arg.is_tensor) read_scalar(value, arg);
      }
    } catch (const Error& error) {
      fail(error.kind, op.name, ": ", error.what());
    }
  }

  PyThreadState* thread_state_ = nullptr;
};

// What each binding is to the code in runtime.cc.
class Runtime {
 public:
  virtual ~Runtime() = default;
  // For work on the device of the tensor `like`, which must outlive the host.
  virtual std::unique_ptr<PythonHost> host(py::handle like) const = 0;
};

// Adds Runtime and its methods to a module.
void bind_runtime(py::module_& module);

}  // namespace fd
