#pragma once

#include "core/row_copy.h"
#include "cuda/runtime.h"

namespace fd {

// Which packed row each output row of rebuild_padding comes from.
struct RebuildIndex {
  static constexpr int64_t kIdle = INT64_MIN, kNoSequence = INT64_MAX;

  Vector<const int32_t> cu_seqlens, this_time, decoder, encoder;
  Vector<const int32_t> offsets;
  bool has_offsets;
  int64_t max_input_length;
  // If this is not empty, `offsets` has each output row's sequence, and this each one's first row.
  Vector<const int32_t> first_rows;

  FD_SHARED int64_t batch() const { return cu_seqlens.size - 1; }

  // The prompt tokens before the last, which get no output row.
  FD_SHARED int64_t skipped(int64_t sequence) const { return greater(encoder[sequence], 1) - 1; }

  // With no branch, so that on a GPU the four loads wait side by side.
  FD_SHARED int64_t first_kept(int64_t sequence) const {
    const int64_t first = cu_seqlens[sequence] + skipped(sequence);
    const bool is_idle =
        (this_time[sequence] == 0) | ((encoder[sequence] | decoder[sequence]) == 0);
    return is_idle ? kIdle : first;
  }

  FD_SHARED int64_t source(int64_t row) const {
    if (!has_offsets) return first_kept(row);
    if (first_rows.size > 0) {
      const int64_t sequence = offsets[row];
      if (!within(sequence, batch())) return sequence == -1 ? kIdle : kNoSequence;
      const int64_t place = row - first_rows[sequence], first = first_kept(sequence);
      return (first == kIdle) | (encoder[sequence] > 0) ? first : first + place;
    }
    const int64_t padded = row + offsets[row];
    if (padded < 0 || padded / max_input_length >= batch()) return kNoSequence;
    const int64_t first = first_kept(padded / max_input_length);
    return first == kIdle ? kIdle : first + padded % max_input_length;
  }

  // The row before the kept one, for a prefill that has one.
  FD_SHARED int64_t first_token_source(int64_t sequence) const {
    const int64_t first = first_kept(sequence);
    return (first != kIdle) & (encoder[sequence] > 1) ? first - 1 : kIdle;
  }
};

struct RebuildParams {
  RebuildIndex index;
  AnyMatrix packed;
  AnyMatrix first_token_out;  // a row a sequence, or none
  AnyMatrix out;

  FD_SHARED int64_t num_copies() const { return out.rows + first_token_out.rows; }
  FD_SHARED int64_t row_bytes() const { return packed.cols * size_of(packed.dtype); }

  FD_SHARED RowCopy copy(int64_t i) const {
    if (i < out.rows) return {row_or_nothing(packed, index.source(i)), out[i]};
    const AnyVector from = row_or_nothing(packed, index.first_token_source(i - out.rows));
    return {from, from.data ? first_token_out[i - out.rows] : AnyVector{}};
  }
};

void run_cpu(const RebuildParams& params);
void run_cuda(const RebuildParams& params, Gpu& gpu);

}  // namespace fd
