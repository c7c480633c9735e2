// set_stop_value_multi_ends: finish the rows that sampled an end token or a stop sequence.
#pragma once

#include "core/views.h"
#include "cuda/runtime.h"

namespace fd {

struct StopParams {
  Vector<int64_t> sampled, next_tokens;
  Vector<bool> stop_flags;
  Vector<const int32_t> this_time;
  Vector<const int64_t> end_ids, step_idx;
  Matrix<const int64_t> pre_ids;
  AnyArray<3> stop_seqs;
  Matrix<const int32_t> stop_seqs_len;
  bool beam_search, stops_every_row;

  FD_SHARED bool is_end(int64_t token) const {
    for (int64_t i = 0; i < end_ids.size; ++i) {
      if (end_ids[i] == token) return true;
    }
    return false;
  }

  FD_SHARED bool can_match(int64_t length, int64_t step) const {
    return length > 0 && length <= stop_seqs.sizes[2] && length <= step;
  }

  FD_SHARED bool ends_with_stop_sequence(int64_t row) const {
    const int64_t step = step_idx[row];
    if (step > pre_ids.cols) return false;
    for (int64_t index = 0; index < stop_seqs_len.cols; ++index) {
      const int64_t length = stop_seqs_len[row][index];
      if (!can_match(length, step)) continue;
      const auto sequence = stop_seqs[row][index].as<const int64_t>();
      int64_t same = 0;
      while (same < length && sequence[same] == pre_ids[row][step - length + same]) ++same;
      if (same == length) return true;
    }
    return false;
  }

  FD_SHARED int64_t num_items() const { return sampled.size; }

  // One thread decides all of a row's outputs, so there is nothing to race on.
  FD_SHARED void process(int64_t row) const {
    const bool was_stopped = stop_flags[row] && !stops_every_row;
    const bool is_vacant = (was_stopped || stops_every_row) && this_time[row] == 0;
    const bool ends = !is_vacant && (was_stopped || (!beam_search && is_end(sampled[row])));
    const bool finishes = ends || ends_with_stop_sequence(row);
    const int64_t token = finishes ? end_ids[0] : is_vacant ? -1 : sampled[row];
    sampled.set(row, token);
    if (finishes || !was_stopped) next_tokens.set(row, token);
    if (finishes || stops_every_row) stop_flags.set(row, true);
  }
};

void run_cpu(const StopParams& params);
void run_cuda(const StopParams& params, Gpu& gpu);

}  // namespace fd
