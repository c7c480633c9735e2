// Which instruction set the CPU kernels use.
#pragma once

namespace fd {

enum class Isa { kPortable, kAvx2, kAvx512 };

// The best that this CPU has, unless FASTDEPLOY_CPU_ISA names a lower one.
Isa active_isa();

// Calls `body.operator()<active_isa()>()`.
template <class Body>
void with_active_isa(Body&& body) {
#ifdef __x86_64__
  if (active_isa() == Isa::kAvx512) return body.template operator()<Isa::kAvx512>();
  if (active_isa() == Isa::kAvx2) return body.template operator()<Isa::kAvx2>();
#endif
  body.template operator()<Isa::kPortable>();
}

}  // namespace fd
