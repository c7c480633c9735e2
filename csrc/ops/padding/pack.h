// get_padding_offset and speculate_get_padding_offset: pack each row's ids end to end.
#pragma once

#include "core/alarm.h"
#include "core/views.h"
#include "cuda/runtime.h"

namespace fd {

// Where each of `batch` rows of `width` starts once its padding is gone.
struct Boundaries {
  Vector<const int32_t> cum_offsets;  // the padding up to and including each row
  int64_t batch, width;
  bool holds_ends = false;  // then cum_offsets is where each row ends

  // For a vector of batch + 1, which starts with 0.
  static Boundaries from_starts(Vector<const int32_t> starts, int64_t batch) {
    return {{starts.data + starts.stride, batch, starts.stride}, batch, 0, true};
  }

  FD_SHARED int64_t operator[](int64_t row) const {
    if (row == 0) return 0;
    return holds_ends ? cum_offsets[row - 1] : row * width - cum_offsets[row - 1];
  }

  // The row that has `token`, or -1 past the last.
  FD_SHARED int64_t holder_of(int64_t token) const {
    return token < (*this)[batch] ? row_of(token) : -1;
  }

  // The last row that starts at or before `token`.
  FD_SHARED int64_t row_of(int64_t token) const {
    int64_t low = 0, high = batch;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      ((*this)[middle] <= token ? low : high) = middle;
    }
    return low;
  }
};

// For an op that is given its rows' boundaries, their lengths and the number of tokens.
struct RowAlarms {
  Alarm bad_offset, bad_length, bad_count;

  FD_SHARED void check(int64_t begin, int64_t end, int64_t length, int64_t tokens) const {
    bad_offset.check(begin <= end);
    bad_length.check(length >= 0);
    bad_count.check(length <= 0 || begin + length <= tokens);
  }
};

struct PackParams {
  Matrix<const int64_t> input_ids;
  Boundaries boundaries;
  Vector<const int32_t> this_time;
  Matrix<const int64_t> draft_tokens;
  Vector<const int32_t> encoder;  // empty unless rows may read drafts

  int64_t spare_id = 0;  // what a slot that no row fills holds
  int32_t spare_row = 0;

  Vector<int64_t> packed_ids;
  Vector<int32_t> batch_ids, cu_seqlens_q, cu_seqlens_k;  // the last two may be empty

  int64_t checked_rows = 0;
  bool allows_long_drafts = false;
  RowAlarms alarms;

  FD_SHARED bool reads_drafts(int64_t row) const { return encoder.size > 0 && encoder[row] <= 0; }

  FD_SHARED void write_boundary(int64_t row) const {
    const auto boundary = static_cast<int32_t>(boundaries[row]);
    cu_seqlens_q.set(row, boundary);
    cu_seqlens_k.set(row, boundary);
  }

  FD_SHARED void check_row(int64_t row) const {
    const int64_t begin = boundaries[row], end = boundaries[row + 1], length = this_time[row];
    const bool fits = reads_drafts(row) ? allows_long_drafts || length <= draft_tokens.cols
                                        : length <= input_ids.cols;
    alarms.bad_offset.check(end <= INT32_MAX);
    alarms.bad_length.check(fits);
    alarms.check(begin, end, length, packed_ids.size);
  }

  // A column past the end of its source reads as 0.
  FD_SHARED void write_token(int64_t token, int64_t row) const {
    const int64_t col = token - boundaries[row];
    const bool is_used = within(row, boundaries.batch) && within(col, this_time[row]);
    const Matrix<const int64_t>& source = is_used && reads_drafts(row) ? draft_tokens : input_ids;
    packed_ids.set(token, !is_used ? spare_id : col < source.cols ? source[row][col] : 0);
    batch_ids.set(token, is_used ? static_cast<int32_t>(row) : spare_row);
  }

  // On a GPU each token finds its own row, so one launch writes every slot and none needs a fill.
  FD_SHARED int64_t num_items() const {
    return greater(greater(packed_ids.size, cu_seqlens_q.size), checked_rows);
  }

  FD_SHARED void process(int64_t item) const {
    if (item < checked_rows) check_row(item);
    if (item < cu_seqlens_q.size) write_boundary(item);
    if (item < packed_ids.size) write_token(item, boundaries.row_of(item));
  }
};

// The running sum of the rows' tokens. With `encoder` it counts only those that need logits, and
// with `decoder` also those of earlier steps.
struct StartsParams {
  Vector<const int32_t> this_time, encoder, decoder;
  int64_t most;                  // no sum passes it
  Vector<int32_t> starts, copy;  // the second may be empty

  FD_SHARED int64_t length(int64_t row) const {
    if (row >= this_time.size) return 0;
    const int64_t tokens = greater(this_time[row], 0);
    if (decoder.size > 0) return tokens + greater(decoder[row], 0);
    return tokens > 0 && encoder.size > 0 && encoder[row] != 0 ? 1 : tokens;
  }

  FD_SHARED void write(int64_t row, int64_t sum) const {
    starts.set(row, static_cast<int32_t>(lesser(sum, most)));
    if (copy.size > 0) copy.set(row, static_cast<int32_t>(lesser(sum, most)));
  }
};

// Each slot's row, and the number of slots that have one.
struct HoldersParams {
  Boundaries boundaries;
  Vector<int32_t> rows, total;

  FD_SHARED int64_t num_items() const { return rows.size + 1; }

  FD_SHARED void process(int64_t slot) const {
    if (slot == rows.size) return total.set(0, static_cast<int32_t>(boundaries[boundaries.batch]));
    rows.set(slot, static_cast<int32_t>(boundaries.holder_of(slot)));
  }
};

void run_cpu(const StartsParams& params);
void run_cuda(const StartsParams& params, Gpu& gpu);

void run_cpu(const PackParams& params);
void run_cuda(const PackParams& params, Gpu& gpu);

}  // namespace fd
