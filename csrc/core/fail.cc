#include <sstream>

#include "core/error.h"

namespace fd {

void fail_with(ErrorKind kind, std::initializer_list<MessagePart> message) {
  std::ostringstream joined;
  for (const MessagePart& part : message) {
    if (part.kind == MessagePart::Kind::kText) joined.write(part.text, part.integer);
    if (part.kind == MessagePart::Kind::kInteger) joined << part.integer;
    if (part.kind == MessagePart::Kind::kReal) joined << part.real;
  }
  throw Error(kind, joined.str());
}

}  // namespace fd
