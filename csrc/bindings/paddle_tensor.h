// Between Paddle's tensors and ours. The eager call and the custom op both go through here.
#pragma once

#include <algorithm>

#include "bindings/reading.h"
#include "core/host.h"
#include "paddle/common/ddim.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/core/generator.h"

namespace fd {

// In the order of fd::DType.
inline constexpr phi::DataType kPaddleDTypes[] = {
    phi::DataType::BOOL,     phi::DataType::INT32,   phi::DataType::INT64,  phi::DataType::FLOAT16,
    phi::DataType::BFLOAT16, phi::DataType::FLOAT32, phi::DataType::FLOAT64};

inline phi::DataType to_paddle(DType dtype) { return kPaddleDTypes[static_cast<int>(dtype)]; }

inline void read_dtype(phi::DataType dtype, Arg& arg) {
  const auto* found = std::ranges::find(kPaddleDTypes, dtype);
  if (found == std::end(kPaddleDTypes)) reject_dtype(arg, phi::DataTypeToString(dtype));
  arg.dtype = static_cast<DType>(found - kPaddleDTypes);
}

inline void read_paddle(const paddle::Tensor& source, Arg& arg) {
  if (!source.is_dense_tensor()) fail(ErrorKind::kType, arg.name(), " must be a dense tensor");
  read_dtype(source.dtype(), arg);
  const auto &sizes = source.dims(), &strides = source.strides();
  if (sizes.size() < 0) arg.reject("holds no data");
  set_rank(arg, sizes.size());
  std::copy_n(sizes.Get(), arg.rank, arg.sizes);
  if (strides.size() == arg.rank) {
    std::copy_n(strides.Get(), arg.rank, arg.strides);
  } else {
    arg.set_contiguous_strides();
  }
  if (arg.numel() > 0) {
    if (!source.initialized()) arg.reject("holds no data");
    arg.data = const_cast<void*>(source.data());
  }
  const phi::AllocationType place = source.place().GetType();
  if (place == phi::AllocationType::GPU) {
    arg.device = {source.place().GetDeviceId()};
  } else if (place != phi::AllocationType::CPU && place != phi::AllocationType::GPUPINNED) {
    reject_device(arg);
  }
}

void* current_stream(const paddle::Tensor& tensor);

// Paddle's allocator, stream and generator, on the op's device.
template <class Base>
class PaddleHost : public Base {
 public:
  Tensor allocate_output(DType dtype, const Shape& shape) override {
    static constexpr Parameter kOutput = tensor("an output");
    Arg arg{.parameter = &kOutput};
    read_paddle(new_outputs_.emplace_back(empty(dtype, shape)), arg);
    return arg;
  }

  void* allocate_scratch(int64_t bytes) override {
    return scratch_.emplace_back(empty(DType::kInt64, {greater<int64_t>(ceil_div(bytes, 8), 1)}))
        .data();
  }

  void* stream() override { return current_stream(*on_gpu_); }

  // The host generator serves GPU calls too: paddle.seed resets it, and it needs no sync.
  int64_t random_seed() override {
    return static_cast<int64_t>(phi::DefaultCPUGenerator()->Random64());
  }

 protected:
  ~PaddleHost() = default;

  void read(const paddle::Tensor& source, Arg& arg) {
    if (on_gpu_ == nullptr && source.is_gpu()) on_gpu_ = &source;
    read_paddle(source, arg);
  }

  std::vector<paddle::Tensor> new_outputs_;

 private:
  paddle::Tensor empty(DType dtype, const Shape& shape) const {
    const phi::Place place = on_gpu_ ? on_gpu_->place() : phi::CPUPlace();
    return paddle::experimental::empty(shape, to_paddle(dtype), place);
  }

  const paddle::Tensor* on_gpu_ = nullptr;  // the first that is
  std::vector<paddle::Tensor> scratch_;
};

// An op's name in Paddle's programs, exported ones too.
std::string custom_op_name(std::string_view op);

// Describes every op to Paddle.
void define_custom_ops();

}  // namespace fd
