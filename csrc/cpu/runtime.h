// Choosing the CPU kernels' instruction set by name, and how they round.
#pragma once

#include <string>
#include <vector>

#include "cpu/isa.h"

namespace fd {

std::string active_isa_name();
std::vector<std::string> supported_isas();
void set_active_isa(const std::string& name);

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
