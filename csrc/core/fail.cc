#include <charconv>
#include <cmath>
#include <iterator>

#include "core/error.h"

namespace fd {
namespace {

// The fewest digits that tell this float from all others. A number that was given as too large or
// too small for a float is infinite or 0 by now, which the message must explain.
std::string spell(float real) {
  char digits[32];
  const std::string text(digits, std::to_chars(digits, std::end(digits), real).ptr);
  return real == 0 || std::isinf(real) ? text + " (as a float32)" : text;
}

}  // namespace

void fail_with(ErrorKind kind, std::initializer_list<MessagePart> message) {
  std::string joined;
  for (const MessagePart& part : message) {
    if (part.kind == MessagePart::Kind::kText) joined.append(part.text, part.integer);
    if (part.kind == MessagePart::Kind::kInteger) joined += std::to_string(part.integer);
    if (part.kind == MessagePart::Kind::kReal) joined += spell(static_cast<float>(part.real));
  }
  throw Error(kind, joined);
}

}  // namespace fd
