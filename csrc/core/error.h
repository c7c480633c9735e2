// What `fail` throws.
#pragma once

#include <stdexcept>
#include <string>

#include "core/fail.h"

namespace fd {

struct Error : std::runtime_error {
  Error(ErrorKind kind, const std::string& message) : runtime_error(message), kind(kind) {}
  ErrorKind kind;
};

}  // namespace fd
