// Errors, by the Python exception that they become.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace fd {

enum class ErrorKind { kType, kValue, kRuntime };

struct Error : std::runtime_error {
  Error(ErrorKind kind, const std::string& message) : runtime_error(message), kind(kind) {}
  ErrorKind kind;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(kind, message.str());
}

}  // namespace fd
