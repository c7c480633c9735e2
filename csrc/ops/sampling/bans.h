// banned_next_ids: the ids that would complete a repeated n-gram or a banned sequence.
#pragma once

#include "core/alarm.h"
#include "core/views.h"

namespace fd {

// An item is one place in the result: a banned sequence, or the n-gram that starts at one token.
struct BansParams {
  AnyMatrix tokens;
  PerRow<int64_t> lengths, ngram_sizes;
  Bounds length_bounds, ngram_bounds;
  AnyArray<3> sequences;  // each row's, each ended by a negative id
  Matrix<int64_t> out;

  FD_SHARED int64_t num_items() const { return out.rows * out.cols; }

  FD_SHARED void process(int64_t item) const {
    const int64_t row = item / out.cols, column = item - row * out.cols;
    const AnyVector history =
        tokens[row].slice(0, clamped(length_bounds.check(lengths[row]), tokens.cols));
    const int64_t start = column - sequences.sizes[1], size = ngram_bounds.check(ngram_sizes[row]);
    int64_t id = -1;
    if (start < 0) {
      id = completion(history, without_padding(sequences[row][column]));
    } else if (size > 0 && size <= history.size - start) {
      id = completion(history, history.slice(start, size));
    }
    out[row].set(column, id);
  }

 private:
  FD_SHARED static AnyVector without_padding(const AnyVector& ids) {
    int64_t size = 0;
    while (size < ids.size && ids.integer(size) >= 0) ++size;
    return ids.slice(0, size);
  }

  // The last of `ids` if `history` ends with the others, and else -1.
  FD_SHARED static int64_t completion(const AnyVector& history, const AnyVector& ids) {
    const int64_t before = ids.size - 1, first = history.size - before;
    if (before < 0 || first < 0) return -1;
    for (int64_t i = 0; i < before; ++i) {
      if (history.integer(first + i) != ids.integer(i)) return -1;
    }
    return greater<int64_t>(ids.integer(before), -1);
  }
};

}  // namespace fd
