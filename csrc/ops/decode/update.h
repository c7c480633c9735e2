// update_inputs: set up each row's next step, and say whether any work is left.
#pragma once

#include "core/views.h"
#include "cuda/runtime.h"

namespace fd {

struct UpdateParams {
  Vector<const bool> stop_flags, is_block_step;
  Vector<int32_t> this_time, encoder, decoder;
  Matrix<int64_t> input_ids;
  Vector<const int64_t> next_tokens, stop_nums;
  Vector<bool> not_need_stop;

  // Returns whether the row's slot is done.
  FD_SHARED bool advance(int64_t row) const {
    const bool is_stopped = stop_flags[row];
    const int64_t length = int64_t{decoder[row]} + greater(encoder[row], 1);
    decoder.set(row, is_stopped ? 0 : static_cast<int32_t>(length));
    this_time.set(row, !is_stopped);
    encoder.set(row, 0);
    input_ids[row].set(0, next_tokens[row]);
    return is_stopped && !is_block_step[row];
  }

  // Slots past the batch count as done.
  FD_SHARED void report(int64_t rows_done) const {
    not_need_stop.set(0, rows_done + (stop_flags.size - this_time.size) < stop_nums[0]);
  }
};

void run_cpu(const UpdateParams& params);
void run_cuda(const UpdateParams& params, Gpu& gpu);

}  // namespace fd
