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
    RowCopy next = params.copy(begin);
    for (int64_t i = begin; i < end; ++i) {
      const RowCopy copy = next;
      if (i + 1 < end) next = params.copy(i + 1);
      // The hardware finds a row's later lines by itself, but cannot guess where the next starts.
      __builtin_prefetch(next.from.data);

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
