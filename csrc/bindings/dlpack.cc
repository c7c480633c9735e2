// Ops on the arrays of any library that speaks DLPack. fastdeploy/_frameworks.py describes each.
#include "bindings/dlpack.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/dlpack_abi.h"
#include "bindings/python.h"
#include "bindings/reading.h"
#include "cpu/runtime.h"
#include "cpu/threads.h"

namespace fd {
namespace {

struct Framework {
  explicit Framework(const py::object& description)
      : array_type(description.attr("array_type")),
        to_capsule(description.attr("to_capsule")),
        empty(description.attr("empty")),
        stream(description.attr("stream")),
        random_seed(description.attr("random_seed")) {}

  py::object array_type, to_capsule, empty, stream, random_seed;
};

void read_capsule(py::handle array, py::handle capsule, Arg& arg) {
  const auto* source =
      static_cast<const dlpack::Tensor*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
  if (source == nullptr) throw py::error_already_set();

  const auto* element = std::ranges::find(dlpack::kElementTypes, source->element);
  if (element == std::end(dlpack::kElementTypes)) {
    reject_dtype(arg, std::string(py::str(array.attr("dtype"))));
  }
  arg.dtype = static_cast<DType>(element - dlpack::kElementTypes);
  if (source->device_type == dlpack::kCuda || source->device_type == dlpack::kCudaManaged) {
    arg.device = {source->device_id};
  } else if (source->device_type != dlpack::kCpu && source->device_type != dlpack::kCudaPinned) {
    reject_device(arg);
  }
  arg.data = source->data + source->byte_offset;
  set_rank(arg, source->rank);
  std::copy_n(source->sizes, arg.rank, arg.sizes);
  if (source->strides) {
    std::copy_n(source->strides, arg.rank, arg.strides);
  } else {
    arg.set_contiguous_strides();
  }
}

DType dtype_of_numpy(const py::dtype& dtype, const Arg& arg) {
  const auto bytes = dtype.itemsize();
  if (dtype.byteorder() != '>') {
    if (dtype.kind() == 'b') return DType::kBool;
    if (dtype.kind() == 'i' && bytes >= 4) return bytes == 4 ? DType::kInt32 : DType::kInt64;
    if (dtype.kind() == 'f' && bytes == 2) return DType::kFloat16;
    if (dtype.kind() == 'f' && bytes == 4) return DType::kFloat32;
    if (dtype.kind() == 'f' && bytes == 8) return DType::kFloat64;
  }
  const std::string name = py::str(dtype.attr("type").attr("__name__"));
  if (name == "bfloat16") return DType::kBFloat16;
  reject_dtype(arg, std::string(py::str(dtype)));
}

// NumPy's DLPack export refuses read-only arrays and ml_dtypes' bfloat16, so they are read
// directly.
void read_numpy(const py::array& array, Arg& arg) {
  arg.dtype = dtype_of_numpy(array.dtype(), arg);
  if (arg.parameter->is_written && !array.writeable()) {
    arg.reject("is written in place, but is read-only");
  }
  arg.data = const_cast<void*>(array.data());
  set_rank(arg, array.ndim());
  for (int dim = 0; dim < arg.rank; ++dim) {
    if (array.strides(dim) % size_of(arg.dtype) != 0) {
      arg.reject("must have strides that are whole elements");
    }
    arg.sizes[dim] = array.shape(dim);
    arg.strides[dim] = array.strides(dim) / size_of(arg.dtype);
  }
}

class DlpackHost final : public PythonHost {
 public:
  DlpackHost(const Framework& framework, py::handle first) : framework_(framework), like_(first) {}

  Tensor allocate_output(DType dtype, const Shape& shape) override {
    return allocate(dtype, shape, outputs_);
  }

  void* allocate_scratch(int64_t bytes) override {
    return allocate(DType::kInt64, {ceil_div(bytes, 8)}, held_).data;
  }

  void* stream() override {
    return reinterpret_cast<void*>(framework_.stream(like_).cast<uintptr_t>());
  }

  int64_t random_seed() override { return framework_.random_seed().cast<int64_t>(); }

 private:
  bool read_tensor(py::handle value, Arg& arg) override {
    if (!py::isinstance(value, framework_.array_type)) return false;
    if (framework_.to_capsule.is_none()) {
      read_numpy(py::reinterpret_borrow<py::array>(value), arg);
    } else {
      const py::object capsule = framework_.to_capsule(value);
      held_.append(capsule);
      read_capsule(value, capsule, arg);
      if (!arg.device.is_cpu() && !std::exchange(has_gpu_, true)) like_ = value;
    }
    return true;
  }

  Tensor allocate(DType dtype, const Shape& shape, py::list& owner) {
    static constexpr Parameter kNew = tensor("a new tensor");
    const py::object array = framework_.empty(shape, name_of(dtype), like_);
    owner.append(array);
    Arg arg{.parameter = &kNew};
    if (!read_tensor(array, arg)) fail(ErrorKind::kRuntime, "the framework made no tensor");
    return arg;
  }

  const Framework& framework_;
  py::handle like_;  // a tensor on the op's device
  bool has_gpu_ = false;
  py::list held_;
};

// Turns an Error into its Python exception.
template <class Result, class... Parameters>
auto translated(Result (*function)(Parameters...)) {
  return [function](Parameters... values) {
    try {
      return function(values...);
    } catch (const Error& error) {
      PythonHost::raise(error);
    }
  };
}

}  // namespace

void bind_dlpack(py::module_& module) {
  py::class_<Framework>(module, "Binding", py::module_local())
      .def(py::init<const py::object&>())
      .def("call", [](const Framework& framework, std::string_view op, const py::tuple& values) {
        return DlpackHost(framework, PyTuple_GetItem(values.ptr(), 0)).call(op, values);
      });
  module.def("op_names", [] {
    std::vector<std::string> names;
    for (const Op& op : all_ops()) names.push_back(op.name);
    return names;
  });
  module.def("parameter_names", translated(+[](std::string_view op) {
               std::vector<std::string> names;
               for (const Parameter& parameter : find_op(op).parameters)
                 names.push_back(parameter.name);
               return names;
             }));
  module.def("supported_isas", supported_isas);
  module.def("active_isa", translated(active_isa_name));
  module.def("set_active_isa", translated(set_active_isa));
  module.def("num_threads", translated(num_threads));
  module.def("set_num_threads", translated(set_num_threads));
}

}  // namespace fd

// Here, since a file of its own would compile all of pybind11 again for this line.
PYBIND11_MODULE(dlpack, module) { fd::bind_dlpack(module); }
