#include "core/call.h"

#include <algorithm>
#include <cstdlib>

#include "cpu/huge_pages.h"

namespace fd {
namespace {

// Taking the interpreter back from another thread can cost milliseconds, so short kernels keep it.
constexpr int64_t kElementsWorthReleasing = 1 << 16;

constexpr Parameter kOutput = tensor("output");

}  // namespace

Call::Call(const Op& op, Args args, Host& host) : args(args), op_(op), host_(host) {
  if (!args[0].device.is_cpu()) gpu_.emplace(args[0].device.gpu, host);
  for (const Arg& arg : args) num_elements_ += arg.is_tensor ? arg.numel() : 0;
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

int64_t Call::random_seed() {
  if (gpu_ && gpu_->is_capturing()) {
    fail(ErrorKind::kValue, "a CUDA graph would replay one random seed for ever. Pass seed, and ",
         "advance a tensor of seeds or positions between replays");
  }
  return host_.random_seed();
}

Call::CpuScope::CpuScope(Call& call)
    : released_(call.num_elements_ >= kElementsWorthReleasing ? &call.host_ : nullptr) {
  if (released_) released_->release_interpreter();
}

Call::CpuScope::~CpuScope() {
  if (released_) released_->acquire_interpreter();
}

}  // namespace fd
