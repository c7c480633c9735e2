// A copy of ids that are known to lie in a table. A traced program reads the copy, so that neither
// a compiler nor an export can drop the check, as both do with Paddle's own assertions.
#pragma once

#include "core/each.h"
#include "core/views.h"

namespace fd {

struct CheckedIdsParams {
  FlatIntegers ids;
  Vector<int64_t> out;

  FD_SHARED int64_t num_items() const { return out.size; }
  FD_SHARED void process(int64_t item) const { out.set(item, ids[item]); }
};

}  // namespace fd
