// The environment's say in which CUDA kernels run.
#pragma once

#include <cstdlib>
#include <string_view>

namespace fd {

// Whether every op must use its plain kernel, so that a fault can be traced to the faster ones.
inline bool plain_kernels_forced() {
  const char* setting = std::getenv("FASTDEPLOY_PLAIN_KERNELS");
  return setting != nullptr && std::string_view(setting) == "1";
}

}  // namespace fd
