// get_padding_offset and speculate_get_padding_offset: pack each row's ids end to end.
#pragma once

#include "core/views.h"
#include "cuda/runtime.h"

namespace fd {

// Where each of `batch` rows of `width` starts once its padding is gone.
struct Boundaries {
  Vector<const int32_t> cum_offsets;  // the padding up to and including each row
  int64_t batch, width;

  FD_SHARED int64_t operator[](int64_t row) const {
    return row == 0 ? 0 : row * width - cum_offsets[row - 1];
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

struct PackParams {
  Matrix<const int64_t> input_ids;
  Boundaries boundaries;
  Vector<const int32_t> this_time;
  Matrix<const int64_t> draft_tokens;
  Vector<const int32_t> encoder;  // empty unless rows may read drafts

  Vector<int64_t> packed_ids;
  Vector<int32_t> batch_ids, cu_seqlens_q, cu_seqlens_k;

  FD_SHARED bool reads_drafts(int64_t row) const { return encoder.size > 0 && encoder[row] <= 0; }

  FD_SHARED void write_boundary(int64_t row) const {
    const auto boundary = static_cast<int32_t>(boundaries[row]);
    cu_seqlens_q.set(row, boundary);
    cu_seqlens_k.set(row, boundary);
  }

  // A slot past the end of its row, and a column past the end of its source, hold 0.
  FD_SHARED void write_token(int64_t token, int64_t row) const {
    const int64_t col = token - boundaries[row];
    const bool is_used = within(row, boundaries.batch) && within(col, this_time[row]);
    const Matrix<const int64_t>& source = is_used && reads_drafts(row) ? draft_tokens : input_ids;
    packed_ids.set(token, is_used && col < source.cols ? source[row][col] : 0);
    batch_ids.set(token, is_used ? static_cast<int32_t>(row) : 0);
  }

  // On a GPU each token finds its own row, so one launch writes every slot and none needs a fill.
  FD_SHARED int64_t num_items() const { return greater(packed_ids.size, cu_seqlens_q.size); }

  FD_SHARED void process(int64_t item) const {
    if (item < cu_seqlens_q.size) write_boundary(item);
    if (item < packed_ids.size) write_token(item, boundaries.row_of(item));
  }
};

void run_cpu(const PackParams& params);
void run_cuda(const PackParams& params, Gpu& gpu);

}  // namespace fd
