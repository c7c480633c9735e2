#include "cpu/runtime.h"

#include <atomic>
#include <cstdlib>

#include "core/error.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fd {
namespace {

Isa parse_isa(const std::string& name) {
  const auto names = supported_isas();
  std::string choices;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) return static_cast<Isa>(i);
    choices.append(i ? ", " : "").append(names[i]);
  }
  fail(ErrorKind::kValue, "FASTDEPLOY_CPU_ISA must be one of ", choices, " on this CPU, got '",
       name, "'");
}

std::atomic<Isa>& isa_setting() {
  static std::atomic<Isa> isa = [] {
    const char* name = std::getenv("FASTDEPLOY_CPU_ISA");
    return parse_isa(name && *name ? name : supported_isas().back());
  }();
  return isa;
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names = {"portable"};
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return names;
  }
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
#endif
  return names;
}

Isa active_isa() { return isa_setting().load(std::memory_order_relaxed); }

std::string active_isa_name() { return supported_isas()[static_cast<int>(active_isa())]; }

void set_active_isa(const std::string& name) { isa_setting() = parse_isa(name); }

#ifdef __x86_64__
// Round to nearest, keep denormals, mask every exception. The low six bits only record events.
constexpr unsigned kIeeeMode = 0x1f80, kEventBits = 0x3f;

IeeeArithmetic::IeeeArithmetic() : saved_(_mm_getcsr() & ~kEventBits) {
  if (saved_ != kIeeeMode) _mm_setcsr(kIeeeMode);
}

IeeeArithmetic::~IeeeArithmetic() {
  if (saved_ != kIeeeMode) _mm_setcsr(saved_);
}
#elif defined(__aarch64__)
// The same mode is all zeros in the floating-point control register.
IeeeArithmetic::IeeeArithmetic() : saved_(__builtin_aarch64_get_fpcr()) {
  if (saved_ != 0) __builtin_aarch64_set_fpcr(0);
}

IeeeArithmetic::~IeeeArithmetic() {
  if (saved_ != 0) __builtin_aarch64_set_fpcr(saved_);
}
#else
IeeeArithmetic::IeeeArithmetic() = default;
IeeeArithmetic::~IeeeArithmetic() = default;
#endif

}  // namespace fd
