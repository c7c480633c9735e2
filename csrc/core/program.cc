#include "core/program.h"

#include <algorithm>
#include <memory>

#include "core/error.h"

namespace fd {
namespace {

// Owns the values between ops. Freeing each after its last use lets the next reuse warm memory.
class Values final : public Host {
 public:
  explicit Values(std::vector<Tensor> inputs)
      : tensors_(std::move(inputs)), memory_(tensors_.size()) {}

  const Tensor& operator[](int number) const { return tensors_[number]; }
  void free(int number) { memory_[number].reset(); }

  Tensor allocate_output(DType dtype, const Shape& shape) override {
    constexpr uintptr_t kLine = 64;
    Tensor& tensor =
        tensors_.emplace_back(Tensor{.dtype = dtype, .rank = static_cast<int>(shape.size())});
    std::ranges::copy(shape, tensor.sizes);
    tensor.set_contiguous_strides();
    char* memory = memory_.emplace_back(new char[tensor.numel() * size_of(dtype) + kLine]).get();
    tensor.data = memory + (-reinterpret_cast<uintptr_t>(memory) & (kLine - 1));
    return tensor;
  }

  void* allocate_scratch(int64_t) override { refuse("GPU memory"); }
  void* stream() override { refuse("stream"); }
  int64_t random_seed() override { refuse("random seed"); }

 private:
  [[noreturn]] static void refuse(const char* what) {
    fail(ErrorKind::kRuntime, "a program has no ", what);
  }

  std::vector<Tensor> tensors_;
  std::vector<std::unique_ptr<char[]>> memory_;
};

class WithoutInterpreter {
 public:
  explicit WithoutInterpreter(Host& host) : host_(host) { host.release_interpreter(); }
  ~WithoutInterpreter() { host_.acquire_interpreter(); }

 private:
  Host& host_;
};

}  // namespace

void Program::add(const Op& op, std::vector<Arg> args, std::vector<int> sources) {
  for (size_t i = 0; i < args.size(); ++i) {
    if (args[i].is_tensor) last_uses_.at(sources[i]) = steps_.size();
  }
  last_uses_.resize(last_uses_.size() + op.outputs.size(), -1);
  steps_.push_back({&op, std::move(args), std::move(sources)});
}

void Program::run(std::vector<Tensor> inputs, Host& host) const {
  Values values(std::move(inputs));
  std::vector<Arg> args;
  const auto run_step = [&](int number, Host& outputs) {
    const Step& step = steps_.at(number);
    args = step.args;
    for (size_t i = 0; i < args.size(); ++i) {
      if (args[i].is_tensor) static_cast<Tensor&>(args[i]) = values[step.sources[i]];
    }
    run_op(*step.op, args, outputs);
    for (size_t i = 0; i < args.size(); ++i) {
      if (args[i].is_tensor && last_uses_[step.sources[i]] == number) values.free(step.sources[i]);
    }
  };
  const int last = static_cast<int>(steps_.size()) - 1;
  {
    const WithoutInterpreter released(host);
    for (int number = 0; number < last; ++number) run_step(number, values);
  }
  run_step(last, host);
}

}  // namespace fd
