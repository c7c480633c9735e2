// Packed sequences that each keep a state in a slot of some tensor.
#pragma once

#include "core/alarm.h"
#include "core/views.h"

namespace fd {

class Call;
struct Arg;

// A run of packed rows. One without a slot gives zeros and touches no state.
struct Span {
  int64_t begin, end;
  int64_t slot;
  int64_t past;  // the tokens that the sequence had before `begin`

  FD_SHARED int64_t size() const { return end - begin; }
  FD_SHARED bool is_live() const { return slot >= 0; }
  FD_SHARED int64_t position_of(int64_t row) const { return past + (row - begin); }
};

// Whatever the tensors hold, spans lie within the rows, cover them all, and fit their slots. A
// kernel that asks for a bad sequence gets one without a slot, and has thereby reported it.
struct Sequences {
  AnyVector cu_seqlens, slots, past_lens;
  int64_t num_rows, num_slots;
  int64_t capacity;  // the most tokens that a slot holds
  Alarm bad_offset, bad_slot, bad_past;

  // The rows before the first sequence, each sequence, and the rows after the last.
  FD_SHARED int64_t num_spans() const { return slots.size + 2; }

  FD_SHARED Span span(int64_t index) const {
    const int64_t begin = start_of(index), end = start_of(index + 1);
    const bool is_inside = 0 <= begin && begin <= end && end <= num_rows;
    if (within(index - 1, slots.size)) {
      const int64_t slot = slots.integer(index - 1), past = past_lens.integer(index - 1);
      if (is_inside && begin < end && slot >= 0 && bad_slot.check(slot < num_slots) &&
          bad_past.check(past >= 0 && past <= capacity - (end - begin))) {
        return {begin, end, slot, past};
      }
    }
    bad_offset.check(is_inside);
    return {clamp(begin), clamp(greater(begin, end)), -1, 0};
  }

  FD_SHARED Span span_of(int64_t row) const {
    // In a step of decoding each sequence has one row, which spares the search its chain of loads.
    if (row < slots.size) {
      const Span guess = span(row + 1);
      if (guess.is_live() && guess.begin == row) return guess;
    }
    int64_t low = 0, high = num_spans();
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (start_of(middle) <= row ? low : high) = middle;
    }
    return span(low);
  }

 private:
  FD_SHARED int64_t start_of(int64_t index) const {
    return index == 0 ? 0 : index == num_spans() ? num_rows : cu_seqlens.integer(index - 1);
  }

  FD_SHARED int64_t clamp(int64_t row) const { return lesser(greater<int64_t>(row, 0), num_rows); }
};

// The spans, cut into pieces of at most `tile` rows without knowing their lengths, which on a GPU
// would take a sync. First comes each span's head, of up to `tile` rows. The rest of the rows go by
// tiles of the whole: a span that starts inside a tile has its head there, so what remains of a
// tile belongs to the span of its first row.
struct Pieces {
  struct Piece {
    Span span;
    int64_t begin, end;

    FD_SHARED bool is_empty() const { return begin >= end; }
    FD_SHARED bool is_head() const { return begin == span.begin; }
  };

  const Sequences& sequences;
  int64_t tile;

  FD_SHARED int64_t size() const {
    return sequences.num_spans() + ceil_div(sequences.num_rows, tile);
  }

  FD_SHARED Piece operator[](int64_t index) const {
    if (index < sequences.num_spans()) {
      const Span span = sequences.span(index);
      return {span, span.begin, lesser(span.begin + tile, span.end)};
    }
    const int64_t first = (index - sequences.num_spans()) * tile;
    const Span span = sequences.span_of(first);
    return {span, greater(first, span.begin + tile), lesser(first + tile, span.end)};
  }
};

// Checks the three arguments, with their contents if the call does that. The call's first argument
// has the packed rows, and `state` the slots.
Sequences read_sequences(Call& call, const Arg& cu_seqlens, const Arg& slots, const Arg& past_lens,
                         const Arg& state, int64_t capacity = INT64_MAX);

}  // namespace fd
