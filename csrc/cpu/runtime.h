// Which instruction set the CPU kernels use, and how they round.
#pragma once

#include <string>
#include <vector>

namespace fd {

enum class Isa { kPortable, kAvx2, kAvx512 };

// The best that this CPU has, unless FASTDEPLOY_CPU_ISA names a lower one.
Isa active_isa();
std::string active_isa_name();
std::vector<std::string> supported_isas();
void set_active_isa(const std::string& name);

// Calls `body.operator()<active_isa()>()`.
template <class Body>
void with_active_isa(Body&& body) {
#ifdef __x86_64__
  if (active_isa() == Isa::kAvx512) return body.template operator()<Isa::kAvx512>();
  if (active_isa() == Isa::kAvx2) return body.template operator()<Isa::kAvx2>();
#endif
  body.template operator()<Isa::kPortable>();
}

// Paddle's executor makes its threads flush denormal numbers to zero. Results must not depend on
// who calls, so kernels run inside one of these.
class IeeeArithmetic {
 public:
  IeeeArithmetic();
  ~IeeeArithmetic();

 private:
  unsigned saved_ = 0;
};

}  // namespace fd
