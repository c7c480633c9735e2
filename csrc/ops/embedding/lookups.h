// Which row of a shard each id looks up.
#pragma once

#include "core/arg.h"

namespace fd {

struct Lookups {
  // A row and a position then share one 64-bit sort key.
  static constexpr int64_t kLimit = INT32_MAX;

  FlatIntegers ids;
  int64_t vocab_start;  // not negative
  int64_t rows;
  int64_t skipped_row = -1;

  FD_SHARED int64_t size() const { return ids.size(); }

  // The row, or `rows` for an id that has none.
  FD_SHARED int64_t row_at(int64_t position) const {
    const int64_t id = ids[position];
    if (id < vocab_start) return rows;
    const int64_t row = id - vocab_start;
    return row < rows && row != skipped_row ? row : rows;
  }
};

inline Lookups read_lookups(const Arg& ids, const Arg& vocab_start, int64_t rows) {
  if (ids.numel() > Lookups::kLimit) {
    ids.reject("must have at most ", Lookups::kLimit, " elements, got ", ids.numel());
  }
  return {ids.flat_integers(), vocab_start.integer_in(at_least(0)), rows};
}

}  // namespace fd
