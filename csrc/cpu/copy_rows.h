// The CPU kernel of a gather. See core/row_copy.h.
#pragma once

#include "core/row_copy.h"
#include "cpu/threads.h"

namespace fd {

template <class Params>
void copy_rows(const Params& params) {
  const int64_t row_bytes = params.row_bytes();
  if (row_bytes == 0) return;
  parallel_for(params.num_copies(), 2 * row_bytes, [&](int64_t begin, int64_t end) {
    // The hardware finds a row's later lines by itself, but cannot guess where the next rows start.
    // Asking for several at once lets their cache misses overlap, which decides for narrow rows.
    // A wide row takes long enough to copy that looking far ahead only gets in its way.
    constexpr int64_t kLine = 64;
    const int64_t ahead = row_bytes < 32 * kLine ? 16 : 2;
    const int64_t head_bytes = lesser(row_bytes, 4 * kLine);
    const Params local = params;  // the copies could write to `params`, for all the compiler knows
    for (int64_t i = begin - ahead; i < end; ++i) {
      if (i + ahead < end) {
        const RowCopy later = local.copy(i + ahead);
        if (later.from.data && later.is_dense()) {
          for (int64_t at = 0; at < head_bytes; at += kLine)
            __builtin_prefetch(later.from.data + at);
        }
      }
      if (i < begin) continue;

      const RowCopy copy = local.copy(i);
      if (copy.to.data == nullptr) continue;
      if (!copy.is_dense()) {
        for (int64_t col = 0; col < copy.to.size; ++col) copy.copy_element(col);
      } else if (copy.from.data) {
        memcpy(copy.to.data, copy.from.data, row_bytes);
      } else {
        memset(copy.to.data, 0, row_bytes);
      }
    }
  });
}

}  // namespace fd
