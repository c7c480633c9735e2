#include "core/call.h"

#include <algorithm>
#include <cstdlib>

#include "cpu/huge_pages.h"
#include "cuda/replays.h"

namespace fd {
namespace {

// Taking the interpreter back from another thread can cost milliseconds, so short kernels keep it.
constexpr int64_t kElementsWorthReleasing = 1 << 16;

constexpr Parameter kOutput = tensor("output");

}  // namespace

Call::Call(const Op& op, Args args, Host& host) : args(args), op_(op), host_(host) {
  const auto on_gpu =
      std::ranges::find_if(args, [](const Arg& arg) { return !arg.device.is_cpu(); });
  if (on_gpu != args.end()) gpu_.emplace(on_gpu->device.gpu, host);
  for (const Arg& arg : args) {
    if (!arg.is_tensor) continue;
    if (gpu_ && arg.device != on_gpu->device) admit_stranger(arg, *on_gpu);
    num_elements_ += arg.numel();
  }
  if (gpu_) raise_reported(*gpu_);
}

void Call::admit_stranger(const Arg& arg, const Arg& on_gpu) {
  if (arg.device.is_cpu() && (arg.parameter->may_be_on_cpu || arg.numel() == 0)) return;
  if (!arg.device.is_cpu() || !gpu_->can_reach(arg.data)) {
    arg.reject("must be on GPU ", on_gpu.device.gpu, " with ", on_gpu.name(),
               ", or in pinned memory, but is on ",
               arg.device.is_cpu() ? "the CPU" : "GPU " + std::to_string(arg.device.gpu));
  }
  uses_pinned_ = true;
}

// No framework knows that a kernel holds its pinned memory, so the host could read it too soon, or
// free it. A graph's owner keeps its buffers, and waits for its replays.
void Call::finish() {
  if (uses_pinned_ && !gpu_->is_capturing()) gpu_->wait();
}

Arg Call::output(int64_t rows) {
  if (specs_.empty()) specs_ = op_.infer(args);
  OutputSpec& spec = specs_.at(num_outputs_++);
  if (rows != kUnknown) spec.shape[0] = rows;

  int64_t bytes = size_of(spec.dtype);
  for (const int64_t size : spec.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      fail(ErrorKind::kValue, op_.outputs[num_outputs_ - 1], " cannot have a size of ", size);
    }
  }
  const Arg result{host_.allocate_output(spec.dtype, spec.shape), &kOutput, true};
  if (on_cpu()) prefer_huge_pages(result.data, bytes);
  num_elements_ += result.numel();
  return result;
}

bool Call::checks_contents() const {
  if (on_cpu()) return true;
  const char* setting = std::getenv("FASTDEPLOY_CHECK_INPUTS");
  return setting != nullptr && std::string_view(setting) == "1";
}

Alarm Call::alarm(const Arg& arg) const {
  return gpu_ && arg.given() ? make_alarm(*gpu_, op_, *arg.parameter) : Alarm{};
}

Bounds Call::expect_values(const Arg& arg, int64_t count, Extent range) {
  const Bounds bounds{range.min, range.max, alarm(arg)};
  if (!arg.is_tensor || !checks_contents()) return bounds;
  const AnyVector values = on_host(arg).per_row_integer(at_least(count)).values;
  for (int64_t row = 0; row < count; ++row) {
    if (range.has(values.integer(row))) continue;
    arg.reject("is ", values.integer(row), " in row ", row, ", but must be ", range.min, " to ",
               range.max);
  }
  return bounds;
}

Arg Call::on_host(const Arg& arg) {
  if (!arg.is_tensor || arg.device.is_cpu() || arg.numel() == 0) return arg;
  const auto [low, high] = arg.byte_span();
  char* copy = host_copies_.emplace_back(new char[high - low]).get();
  gpu_->copy_to_host(copy, static_cast<char*>(arg.data) + low, high - low);
  Arg result = arg;
  result.data = copy - low;
  result.device = {};
  return result;
}

void Call::copy_to_host(const void* from, const Arg& to) {
  gpu_->copy_to_host(to.data, from, size_of(to.dtype));
}

PerRow<int64_t> Call::random_seed() {
  const int64_t seed = host_.random_seed();
  if constexpr (kWithCuda) {
    if (gpu_ && gpu_->is_capturing()) return seed_of_each_replay(seed, *gpu_);
  }
  return {.scalar = seed};
}

Call::CpuScope::CpuScope(Call& call)
    : released_(call.num_elements_ >= kElementsWorthReleasing ? &call.host_ : nullptr) {
  if (released_) released_->release_interpreter();
}

Call::CpuScope::~CpuScope() {
  if (released_) released_->acquire_interpreter();
}

}  // namespace fd
