// set_value_by_flags_and_idx: record the token that each running row feeds to the model.
#pragma once

#include "ops/decode/generated.h"

namespace fd {

struct HistoryParams {
  int64_t batch;
  Generated<int64_t> pre_ids;
  Matrix<const int64_t> input_ids;
  Vector<const int32_t> encoder, decoder;
  Vector<const int64_t> step_idx;
  Vector<const bool> stop_flags;
  Alarm bad_step, bad_encoder;

  FD_SHARED bool records(int64_t row) const {
    return !stop_flags[row] && (encoder[row] != 0 || decoder[row] != 0) && step_idx[row] > 0;
  }

  FD_SHARED int64_t fed_column(int64_t row) const { return greater(encoder[row], 1) - 1; }

  FD_SHARED int64_t num_items() const { return batch; }

  FD_SHARED void process(int64_t row) const {
    if (!records(row)) return;
    const int64_t step = step_idx[row], col = fed_column(row);
    if (bad_step.check(step < pre_ids[row].size) && bad_encoder.check(col < input_ids.cols))
      pre_ids[row].set(step, input_ids[row][col]);
  }
};

}  // namespace fd
