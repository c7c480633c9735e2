// set_stop_value_multi_ends: finish the rows that sampled an end token or a stop sequence.
#pragma once

#include "ops/decode/generated.h"

namespace fd {

struct StopParams {
  Vector<int64_t> sampled, next_tokens;
  Vector<bool> stop_flags;
  Vector<const int32_t> this_time;
  EndIds end_ids;
  Vector<const int64_t> step_idx, min_tokens;  // the second may be empty
  Generated<const int64_t> pre_ids;
  StopSequences sequences;
  bool beam_search, stops_every_row;
  Alarm bad_step;

  FD_SHARED bool ends_with_stop_sequence(int64_t row) const {
    const Vector<const int64_t> history = pre_ids[row];
    const int64_t step = step_idx[row];
    if (step <= history.size)
      return sequences.end(row, step, [&](int64_t i) { return history[i]; });
    bad_step.check(!sequences.any_can_match(row, step));
    return false;
  }

  FD_SHARED int64_t num_items() const { return sampled.size; }

  // One thread decides all of a row's outputs, so there is nothing to race on.
  FD_SHARED void process(int64_t row) const {
    const bool was_stopped = stop_flags[row] && !stops_every_row;
    const bool is_vacant = (was_stopped || stops_every_row) && this_time[row] == 0;
    const bool may_end = min_tokens.size == 0 || step_idx[row] >= min_tokens[row];
    const bool ends =
        !is_vacant && (was_stopped || (may_end && !beam_search && end_ids.has(sampled[row])));
    const bool finishes = ends || (may_end && ends_with_stop_sequence(row));
    const int64_t token = finishes ? end_ids[0] : is_vacant ? -1 : sampled[row];
    sampled.set(row, token);
    if (finishes || !was_stopped) next_tokens.set(row, token);
    if (finishes || stops_every_row) stop_flags.set(row, true);
  }
};

}  // namespace fd
