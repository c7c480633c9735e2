#include "core/program.h"

#include <algorithm>
#include <chrono>

#include "core/error.h"

namespace fd {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kBetweenSignalChecks = std::chrono::milliseconds(100);

Tensor part_of(const Tensor& whole, const Program::Source& source) {
  if (!source.shape) return whole;
  Tensor row = whole, part = whole;
  row.sizes[0] = part.sizes[0] = 1;
  part.rank = 1 + static_cast<int>(lesser<size_t>(source.shape->size(), kMaxRank - 1));
  std::copy_n(source.shape->begin(), part.rank - 1, part.sizes + 1);
  if (whole.rank < 2 || !row.is_contiguous() ||
      !within(source.first, row.numel() - part.numel() + 1)) {
    fail(ErrorKind::kValue, "a program takes columns that its tensor does not have");
  }
  part.set_contiguous_strides();
  part.sizes[0] = whole.sizes[0], part.strides[0] = whole.strides[0];
  part.data = static_cast<char*>(whole.data) + source.first * size_of(whole.dtype);
  return part;
}

}  // namespace

// The host that a program's ops see. On the CPU it lets other Python threads run meanwhile.
class Program::Run final : public Host {
 public:
  Run(const Program& program, std::span<const Tensor> inputs, Workspace& workspace, void* stream)
      : program_(program), workspace_(workspace), stream_(stream) {
    tensors_.reserve(program.values_.size() - program.kept_.size());
    tensors_.assign(inputs.begin(), inputs.end());
  }

  ~Run() { set_released(false); }

  void perform(const Step& step) {
    if (Clock::now() > next_check_) {
      set_released(false);
      workspace_.host.check_signals();
      next_check_ = Clock::now() + kBetweenSignalChecks;
    }
    set_released(workspace_.device.is_cpu());
    args_ = step.args;
    for (size_t i = 0; i < args_.size(); ++i) {
      const Source& source = step.sources[i];
      if (args_[i].is_tensor) static_cast<Tensor&>(args_[i]) = part_of(at(source.value), source);
    }
    run_op(*step.op, args_, *this);
    for (const Tensor& scratch : std::exchange(scratch_, {})) workspace_.give_back(scratch);
    for (const int value : step.dying) {
      if (!program_.values_[value].is_result) workspace_.give_back(at(value));
    }
  }

  Tensor allocate_output(DType dtype, const Shape& shape) override {
    if (!program_.values_.at(program_.kept_.size() + tensors_.size()).is_result) {
      return tensors_.emplace_back(workspace_.take(dtype, shape));
    }
    set_released(false);
    tensors_.push_back(workspace_.result(num_results_++, dtype, shape));
    set_released(workspace_.device.is_cpu());
    return tensors_.back();
  }

  void* allocate_scratch(int64_t bytes) override {
    return scratch_.emplace_back(workspace_.take(DType::kBool, {bytes})).data;
  }

  void* stream() override { return stream_; }
  int64_t random_seed() override { fail(ErrorKind::kRuntime, "a program draws no seed"); }

 private:
  const Tensor& at(size_t value) const {
    const std::vector<Tensor>& kept = program_.kept_;
    return value < kept.size() ? kept[value] : tensors_.at(value - kept.size());
  }

  void set_released(bool is_released) {
    if (std::exchange(is_released_, is_released) == is_released) return;
    is_released ? workspace_.host.release_interpreter() : workspace_.host.acquire_interpreter();
  }

  const Program& program_;
  Workspace& workspace_;
  void* const stream_;
  std::vector<Tensor> tensors_, scratch_;
  std::vector<Arg> args_;
  size_t num_results_ = 0;
  bool is_released_ = false;
  Clock::time_point next_check_ = Clock::now() + kBetweenSignalChecks;
};

Program::Program(std::vector<Tensor> kept, int num_inputs)
    : kept_(std::move(kept)), num_inputs_(num_inputs), values_(kept_.size() + num_inputs) {}

void Program::add(const Op& op, std::vector<Arg> args, std::vector<Source> sources) {
  const int number = static_cast<int>(steps_.size());
  Step& step = steps_.emplace_back(Step{&op, std::move(args), std::move(sources)});
  for (const Source& source : step.sources) {
    if (source.value < 0 || values_.at(source.value).last_step < 0) continue;
    std::erase(steps_[std::exchange(values_[source.value].last_step, number)].dying, source.value);
    step.dying.push_back(source.value);
  }
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    step.dying.push_back(static_cast<int>(values_.size()));
    values_.push_back({number});
  }
}

void Program::run(std::span<const Tensor> inputs, Workspace& workspace, void* stream) const {
  if (inputs.size() != num_inputs_) {
    fail(ErrorKind::kValue, "the program has ", num_inputs_, " inputs, got ", inputs.size());
  }
  Run run(*this, inputs, workspace, stream);
  for (const Step& step : steps_) run.perform(step);
}

}  // namespace fd
