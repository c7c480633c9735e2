// The size of a packed output, which FastDeploy passes as a tensor.
#pragma once

#include "core/call.h"

namespace fd {

// `stated`, if the caller gave it; otherwise the one element of `counted`, at the cost of a sync.
inline int64_t token_count(Call& call, const Arg& counted, const Arg& stated) {
  counted.expect(kIntegers);
  if (counted.numel() != 1) counted.reject("must have one element, got ", counted.numel());
  // Boundaries and offsets are int32.
  if (stated.given()) return stated.integer_in({0, INT32_MAX});
  const int64_t count = call.on_host(counted).flat_integers()[0];
  if (!within(count, INT32_MAX + int64_t{1})) {
    counted.reject("must be 0 to ", INT32_MAX, ", got ", count);
  }
  return count;
}

}  // namespace fd
