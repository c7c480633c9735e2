// What the environment says about the choice of CUDA kernels.
#pragma once

#include <cstdlib>
#include <string_view>

namespace fd {

// FASTDEPLOY_PLAIN_KERNELS=1 gives each op its general kernel and a plain launch, so that a user
// can tell a fault of a specialised one from any other.
inline bool plain_kernels_forced() {
  const char* setting = std::getenv("FASTDEPLOY_PLAIN_KERNELS");
  return setting != nullptr && std::string_view(setting) == "1";
}

}  // namespace fd
