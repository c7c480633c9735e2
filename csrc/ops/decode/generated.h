// Each row's generated ids, and what the ops that end a row look for in them.
#pragma once

#include "core/alarm.h"
#include "core/views.h"

namespace fd {

// A buffer of generated ids alone, or FastDeploy's token_ids_all, where they follow the prompt.
template <class T>
struct Generated {
  Matrix<T> ids;
  Vector<const int64_t> prompt_lens;  // empty if the buffer holds no prompts
  Bounds prompt_bounds;

  FD_SHARED int64_t start(int64_t row) const {
    return prompt_lens.size > 0 ? clamped(prompt_bounds.check(prompt_lens[row]), ids.cols) : 0;
  }

  // To the end of the buffer's row.
  FD_SHARED Vector<T> operator[](int64_t row) const {
    const int64_t first = start(row);
    return {ids[row].data + first * ids.col_stride, ids.cols - first, ids.col_stride};
  }
};

struct EndIds : Vector<const int64_t> {
  FD_SHARED bool has(int64_t token) const {
    for (int64_t i = 0; i < size; ++i) {
      if ((*this)[i] == token) return true;
    }
    return false;
  }
};

struct StopSequences {
  AnyArray<3> ids;
  Matrix<const int32_t> lengths;

  FD_SHARED bool can_match(int64_t length, int64_t count) const {
    return length > 0 && length <= ids.sizes[2] && length <= count;
  }

  FD_SHARED bool any_can_match(int64_t row, int64_t count) const {
    for (int64_t index = 0; index < lengths.cols; ++index) {
      if (can_match(lengths[row][index], count)) return true;
    }
    return false;
  }

  // Whether `count` tokens, of which `token_at(i)` gives each, end with one of the row's sequences.
  template <class TokenAt>
  FD_SHARED bool end(int64_t row, int64_t count, TokenAt token_at) const {
    for (int64_t index = 0; index < lengths.cols; ++index) {
      const int64_t length = lengths[row][index];
      if (!can_match(length, count)) continue;
      const auto sequence = ids[row][index].as<const int64_t>();
      int64_t same = 0;
      while (same < length && sequence[same] == token_at(count - length + same)) ++same;
      if (same == length) return true;
    }
    return false;
  }
};

}  // namespace fd
