// Ops on the arrays of any library that speaks DLPack. fastdeploy/_binding/ describes each.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/dlpack_abi.h"
#include "bindings/python.h"
#include "bindings/reading.h"

namespace fd {

struct Framework {
  explicit Framework(const py::object& description)
      : array_type(description.attr("array_type")),
        to_capsule(description.attr("to_capsule")),
        empty(description.attr("empty")),
        stream(description.attr("stream")),
        random_seed(description.attr("random_seed")) {
    const py::object offer = py::getattr(array_type, dlpack::kExchangeAttribute, py::none());
    if (!PyCapsule_IsValid(offer.ptr(), dlpack::kExchangeName)) return;
    const auto* exchange = offer.cast<py::capsule>().get_pointer<dlpack::Exchange>();
    if (exchange->major_version == 1) describe = exchange->describe;
  }

  py::object array_type, to_capsule, empty, stream, random_seed;
  decltype(dlpack::Exchange::describe) describe = nullptr;
};

inline void read_dlpack(py::handle array, const dlpack::Tensor& source, Arg& arg) {
  const auto* element = std::ranges::find(dlpack::kElementTypes, source.element);
  if (element == std::end(dlpack::kElementTypes)) {
    reject_dtype(arg, std::string(py::str(array.attr("dtype"))));
  }
  arg.dtype = static_cast<DType>(element - dlpack::kElementTypes);
  if (source.device_type == dlpack::kCuda || source.device_type == dlpack::kCudaManaged) {
    arg.device = {source.device_id};
  } else if (source.device_type != dlpack::kCpu && source.device_type != dlpack::kCudaPinned) {
    reject_device(arg);
  }
  arg.data = source.data + source.byte_offset;
  set_rank(arg, source.rank);
  std::copy_n(source.sizes, arg.rank, arg.sizes);
  if (source.strides) {
    std::copy_n(source.strides, arg.rank, arg.strides);
  } else {
    arg.set_contiguous_strides();
  }
}

inline DType dtype_of_numpy(const py::dtype& dtype, const Arg& arg) {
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
inline void read_numpy(const py::array& array, Arg& arg) {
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

class DlpackHost : public PythonHost {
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

  py::list outputs() override { return outputs_; }

  bool read_tensor(py::handle value, Arg& arg) override {
    if (!py::isinstance(value, framework_.array_type)) return false;
    read_array(value, arg);
    return true;
  }

 protected:
  void read_array(py::handle value, Arg& arg) {
    if (framework_.to_capsule.is_none()) {
      read_numpy(py::reinterpret_borrow<py::array>(value), arg);
    } else {
      read_dlpack(value, describe(value), arg);
      if (!arg.device.is_cpu() && !std::exchange(has_gpu_, true)) like_ = value;
    }
  }

 private:
  dlpack::Tensor describe(py::handle array) {
    if (dlpack::Tensor source; framework_.describe) {
      if (framework_.describe(array.ptr(), &source) != 0) throw py::error_already_set();
      return source;
    }
    const py::object capsule = framework_.to_capsule(array);
    held_.append(capsule);
    const void* source = PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName);
    if (source == nullptr) throw py::error_already_set();
    return *static_cast<const dlpack::Tensor*>(source);
  }

  Tensor allocate(DType dtype, const Shape& shape, py::list& owner) {
    static constexpr Parameter kNew = tensor("a new tensor");
    const py::object array = framework_.empty(shape, name_of(dtype), like_);
    owner.append(array);
    Arg arg{.parameter = &kNew};
    read_array(array, arg);
    return arg;
  }

  const Framework& framework_;
  py::handle like_;  // a tensor on the op's device
  bool has_gpu_ = false;
  py::list outputs_, held_;
};

class DlpackBinding final : public Runtime {
 public:
  explicit DlpackBinding(const py::object& description) : framework_(description) {}

  py::list call(std::string_view op, const py::tuple& values) const {
    return DlpackHost(framework_, PyTuple_GetItem(values.ptr(), 0)).call(op, values);
  }

  std::unique_ptr<PythonHost> host(py::handle like) const override {
    return std::make_unique<DlpackHost>(framework_, like);
  }

 private:
  const Framework framework_;
};

}  // namespace fd
