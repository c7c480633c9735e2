// update_inputs and update_inputs_v1: set up each row's next step, and say whether any work is
// left.
#pragma once

#include "core/alarm.h"
#include "core/views.h"

namespace fd {

struct NextInputs {
  Vector<int32_t> this_time, encoder, decoder;
  Matrix<int64_t> input_ids;
  Vector<const int64_t> next_tokens;

  FD_SHARED int64_t num_items() const { return this_time.size; }
  FD_SHARED void feed(int64_t row) const { input_ids[row].set(0, next_tokens[row]); }

  // The row decodes one token after `length`, or is idle.
  FD_SHARED void set_lengths(int64_t row, bool runs, int64_t length) const {
    decoder.set(row, runs ? static_cast<int32_t>(length) : 0);
    this_time.set(row, runs);
    encoder.set(row, 0);
  }
};

struct UpdateParams : NextInputs {
  Vector<const bool> stop_flags, is_block_step;
  Vector<const int64_t> stop_nums;  // empty: every slot must be done
  Vector<bool> is_busy;

  // Returns whether the row's slot is done.
  FD_SHARED bool process(int64_t row) const {
    const bool is_stopped = stop_flags[row];
    set_lengths(row, !is_stopped, int64_t{decoder[row]} + greater(encoder[row], 1));
    feed(row);
    return is_stopped && !is_block_step[row];
  }

  // Slots past the batch count as done.
  FD_SHARED void report(int64_t rows_done) const {
    const int64_t enough = stop_nums.size > 0 ? stop_nums[0] : stop_flags.size;
    is_busy.set(0, rows_done + (stop_flags.size - this_time.size) < enough);
  }
};

// For a scheduler that hands out prompts in chunks, and the cache in blocks.
struct PagedUpdateParams : NextInputs {
  Vector<bool> stop_flags, is_block_step;
  Vector<int32_t> blocked_lengths;
  Vector<int64_t> sampled;
  Vector<const int64_t> prompt_lens;
  Matrix<const int32_t> block_tables;
  int64_t block_size;
  bool stops_every_row;
  Bounds this_time_bounds, decoder_bounds;
  Vector<bool> is_busy;

  // Returns whether the row still runs.
  FD_SHARED bool process(int64_t row) const {
    const int64_t length =
        decoder_bounds.check(decoder[row]) + this_time_bounds.check(this_time[row]);
    const bool runs = !stop_flags[row] && goes_on(row, length);
    set_lengths(row, runs, length);
    if (!runs) stop_flags.set(row, true);
    return runs;
  }

  FD_SHARED bool goes_on(int64_t row, int64_t length) const {
    if (length < prompt_lens[row]) {
      sampled.set(row, -1);  // a draw within the prompt is no token
      return false;
    }
    if (stops_every_row) return false;
    feed(row);
    const int64_t block = length / block_size;
    if (within(block, block_tables.cols) && block_tables[row][block] != -1) return true;
    blocked_lengths.set(row, static_cast<int32_t>(length));
    is_block_step.set(row, true);
    return false;
  }

  FD_SHARED void report(int64_t running) const { is_busy.set(0, running > 0); }
};

}  // namespace fd
