#include "cpu/runtime.h"

#include <atomic>
#include <cstdlib>

#include "core/error.h"
#include "cpu/products.h"

#ifdef __x86_64__
#include <sys/syscall.h>
#include <unistd.h>
#include <xmmintrin.h>
#endif

namespace fd {
namespace {

struct Level {
  const char* name;
  Isa isa;
  Products products = Products::kPlain;
};

// These run the forms for newer processors slowly on any, so that tests can reach them.
constexpr Level kStandIns[] = {{"portable-vnni", Isa::kPortable, Products::kBFloat16},
                               {"portable-amx", Isa::kPortable, Products::kAmx}};

// The best is last.
const std::vector<Level>& supported_levels() {
  static const auto supported = [] {
    std::vector<Level> levels = {{"portable", Isa::kPortable}};
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    const auto add = [&](Level level, bool is_there) {
      if (is_there) levels.push_back(level);
      return is_there;
    };
    // Every CPU with AVX2 and FMA has F16C too.
    if (!add({"avx2", Isa::kAvx2}, HAS("avx2") && HAS("fma") && HAS("bmi2"))) return levels;
    add({"avx2-vnni", Isa::kAvx2, Products::kVnni}, HAS("avxvnni"));
    if (add({"avx512", Isa::kAvx512}, HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) &&
        add({"avx512-vnni", Isa::kAvx512, Products::kVnni}, HAS("avx512vnni")) &&
        add({"avx512-bf16", Isa::kAvx512, Products::kBFloat16}, HAS("avx512bf16"))) {
      add({"amx", Isa::kAvx512, Products::kAmx}, HAS("amx-int8") && HAS("amx-bf16"));
    }
#undef HAS
#endif
    return levels;
  }();
  return supported;
}

const Level* find_level(const std::string& name) {
  for (const Level& level : kStandIns) {
    if (level.name == name) return &level;
  }
  std::string choices;
  for (const Level& level : supported_levels()) {
    if (level.name == name) return &level;
    choices.append(choices.empty() ? "" : ", ").append(level.name);
  }
  fail(ErrorKind::kValue, "FASTDEPLOY_CPU_ISA must be one of ", choices, " on this CPU, got '",
       name, "'");
}

std::atomic<const Level*>& level_setting() {
  static std::atomic<const Level*> level = [] {
    const char* name = std::getenv("FASTDEPLOY_CPU_ISA");
    return name && *name ? find_level(name) : &supported_levels().back();
  }();
  return level;
}

const Level& active_level() { return *level_setting().load(std::memory_order_relaxed); }

// Linux saves the tiles only for a process that asks. That makes its signal stacks larger, so we
// ask no sooner than we need them.
bool may_use_tiles() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool may = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return may;
#else
  return false;
#endif
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Level& level : supported_levels()) names.push_back(level.name);
  return names;
}

Isa active_isa() { return active_level().isa; }

Products active_products() {
  const Level& level = active_level();
  const bool needs_tiles = level.products == Products::kAmx && level.isa != Isa::kPortable;
  return needs_tiles && !may_use_tiles() ? Products::kBFloat16 : level.products;
}

std::string active_isa_name() { return active_level().name; }

void set_active_isa(const std::string& name) { level_setting() = find_level(name); }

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
