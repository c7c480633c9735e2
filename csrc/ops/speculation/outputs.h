// speculate_get_seq_lens_output and speculate_get_output_padding_offset: which of a speculative
// step's tokens need logits, and where they lie.
#pragma once

#include "ops/padding/pack.h"

namespace fd {

struct OutputLengthsParams {
  Vector<const int32_t> this_time, encoder;
  Vector<int32_t> lengths;

  FD_SHARED int64_t num_items() const { return lengths.size; }

  FD_SHARED void process(int64_t row) const {
    const int32_t tokens = this_time[row];
    lengths.set(row, tokens != 0 && encoder[row] != 0 ? 1 : tokens);
  }
};

struct OutputOffsetsParams {
  Boundaries boundaries;
  Vector<const int32_t> lengths;
  Vector<int32_t> token_offsets, row_offsets;
  RowAlarms alarms;

  FD_SHARED int32_t padding_before(int64_t row) const {
    return row == 0 ? 0 : boundaries.cum_offsets[row - 1];
  }

  // A slot that no row fills holds 0.
  FD_SHARED void write_token(int64_t token, int64_t row) const {
    const bool is_used = row < boundaries.batch && within(token - boundaries[row], lengths[row]);
    token_offsets.set(token, is_used ? padding_before(row) : 0);
  }

  FD_SHARED int64_t num_items() const { return greater(token_offsets.size, row_offsets.size); }

  FD_SHARED void process(int64_t item) const {
    if (item < row_offsets.size) {
      alarms.check(boundaries[item], boundaries[item + 1], lengths[item], token_offsets.size);
      row_offsets.set(item, padding_before(item));
    }
    if (item < token_offsets.size) write_token(item, boundaries.row_of(item));
  }
};

void run_cpu(const OutputOffsetsParams& params);
void run_cuda(const OutputOffsetsParams& params, Gpu& gpu);

}  // namespace fd
