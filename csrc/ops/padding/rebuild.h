#pragma once

#include "core/alarm.h"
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

  // An older FastDeploy passed the padding before each row in place of the boundaries. That list
  // has one entry a row, and steps by each row's padding where ours steps by its length. Either it
  // or the lengths may have spare slots, which hold anything. Boundaries end the loop at once.
  FD_SHARED bool holds_cum_offsets(int64_t packed_rows) const {
    if (max_input_length <= 0) return false;  // the newer form has none
    int64_t sequence = 0, tokens = 0;
    bool steps_by_length = true;
    for (; sequence < batch(); ++sequence) {
      const int64_t length = this_time[sequence];
      const int64_t step = int64_t{cu_seqlens[sequence + 1]} - cu_seqlens[sequence];
      if (step + length != max_input_length) break;
      steps_by_length &= step == length;
      tokens += length;
    }
    const bool has_last = sequence < this_time.size, is_whole = has_last && sequence == batch();
    const int64_t last = has_last ? this_time[sequence] : 0;
    const bool has_every_token = tokens + last == packed_rows;
    // Where each row is half padding the lists agree, but that the older one has a row more.
    return steps_by_length ? is_whole && last > 0 && has_every_token : is_whole || has_every_token;
  }
};

struct RebuildParams {
  RebuildIndex index;
  AnyMatrix packed;
  AnyMatrix first_token_out;  // a row a sequence, or none
  AnyMatrix out;
  Alarm bad_boundary, bad_offset;

  FD_SHARED int64_t num_copies() const { return out.rows + first_token_out.rows; }
  FD_SHARED int64_t row_bytes() const { return packed.cols * size_of(packed.dtype); }

  FD_SHARED AnyVector packed_row(int64_t source) const {
    if (within(source, packed.rows)) return packed[source];
    if (bad_offset.check(source != RebuildIndex::kNoSequence))
      bad_boundary.check(source == RebuildIndex::kIdle);
    return {};
  }

  FD_SHARED RowCopy copy(int64_t i) const {
    if (i == 0) bad_boundary.check(!index.holds_cum_offsets(packed.rows));
    if (i < out.rows) return {packed_row(index.source(i)), out[i]};
    const AnyVector from = packed_row(index.first_token_source(i - out.rows));
    return {from, from.data ? first_token_out[i - out.rows] : AnyVector{}};
  }
};

void run_cpu(const RebuildParams& params);
void run_cuda(const RebuildParams& params, Gpu& gpu);

}  // namespace fd
