// Raising an error. This header uses no standard strings, which nvcc takes seconds to read.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>

namespace fd {

// The Python exception that an error becomes.
enum class ErrorKind { kType, kValue, kRuntime };

// Text, which it does not own, or a number.
struct MessagePart {
  enum class Kind { kText, kInteger, kReal } kind = Kind::kText;
  const char* text = nullptr;
  int64_t integer = 0;  // for text, its length
  double real = 0;

  MessagePart(const char* text) : text(text), integer(__builtin_strlen(text)) {}
  MessagePart(const char& letter) : text(&letter), integer(1) {}

  template <class T>
    requires(!std::is_convertible_v<T, const char*>)
  MessagePart(const T& value) {
    if constexpr (std::is_integral_v<T>) {
      kind = Kind::kInteger, integer = value;
    } else if constexpr (std::is_floating_point_v<T>) {
      kind = Kind::kReal, real = value;
    } else {
      text = value.data(), integer = value.size();
    }
  }
};

[[noreturn]] void fail_with(ErrorKind kind, std::initializer_list<MessagePart> message);

// Throws the Error of core/error.h, with the parts joined as its message.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Parts&... parts) {
  fail_with(kind, {parts...});
}

}  // namespace fd
