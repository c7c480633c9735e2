// `sample` and `verify_drafts`: whole rows of logits in, tokens out.
#pragma once

#include "core/alarm.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/sampling/options.h"

namespace fd {

template <class Row>
FD_TWIN int64_t sample_row(Row& row, AnyVector logits, const SampleOptions& options,
                           int64_t sequence, AnyVector drafts, int64_t mask_shift) {
  RowInput input{logits};
  DrawOptions given;
  if (!options.read(row, sequence, drafts, given, input.edits)) return -1;
  input.edits.bitmask.data += mask_shift;
  const DrawOptions& draw_options = row.keep(given);
  const Key best = row.scan(input);
  if (!draw_options.weighs_row() && !row.continue_alone()) return -1;
  return draw(row, best, draw_options, [&](int k) { return kth_key(row, k, best); });
}

struct SampleParams {
  AnyMatrix logits;
  SampleOptions options;
  Vector<int64_t> ids;

  RowsShape shape() const { return {logits.rows, logits.cols, options.num_edited_ids()}; }

  template <class Row>
  FD_TWIN void process(int64_t item, Row& row) const {
    const int64_t id = sample_row(row, logits[item], options, item, {}, 0);
    if (row.leads()) ids.set(item, id);
  }
};

// An item is one sequence at one draft position. Each position is drawn as if
// the drafts before it were right, so a GPU draws them all at once and `finish` cuts off the rest.
struct VerifyParams {
  AnyMatrix logits, drafts;
  AnyVector lengths;
  SampleOptions options;
  Vector<int64_t> starts;  // each sequence's first row of logits; scratch
  Matrix<int64_t> ids;     // contiguous
  Vector<int32_t> counts;
  // The words between the masks of a sequence's positions, or else of the rows of logits.
  int64_t mask_stride = 0;
  bool masks_follow_logits = false;
  Alarm bad_length;

  RowsShape shape() const {
    return {ids.rows * ids.cols, logits.cols, options.num_edited_ids() + drafts.cols};
  }

  FD_SHARED int64_t length(int64_t sequence) const {
    const int64_t length = lengths.integer(sequence);
    return within(length, ids.cols + 1) ? length : 0;
  }

  FD_SHARED void set_start(int64_t sequence, int64_t start) const {
    const int64_t length = lengths.integer(sequence);
    bad_length.check(within(length, ids.cols + 1) && start + length <= logits.rows);
    starts.set(sequence, start);
  }

  template <class Row>
  FD_TWIN void process(int64_t item, Row& row) const {
    int64_t* const& out = row.keep(ids.data + item);
    const int64_t sequence = item / ids.cols, step = item - sequence * ids.cols;
    const int64_t source = starts[sequence] + step;
    AnyVector earlier = drafts[sequence];
    earlier.size = step;
    const bool is_live = step < length(sequence) && source < logits.rows;
    const int64_t mask_shift = (masks_follow_logits ? source : step) * mask_stride;
    const int64_t id =
        is_live ? sample_row(row, logits[source], options, sequence, earlier, mask_shift) : -1;
    if (row.leads()) store(out, id);
  }

  FD_SHARED bool accepts(int64_t sequence, int64_t step) const {
    const int64_t id = ids[sequence][step];
    return id >= 0 && step < drafts.cols && id == drafts[sequence].integer(step);
  }

  // `last` is the first step that was not accepted.
  FD_SHARED void finish(int64_t sequence, int64_t last) const {
    counts.set(sequence, static_cast<int32_t>(last + (ids[sequence][last] >= 0)));
    for (int64_t step = last + 1; step < ids.cols; ++step) ids[sequence].set(step, -1);
  }
};

template <Isa>
void run_simd(const SampleParams& params);
void run_cuda(const SampleParams& params, Gpu& gpu);

template <Isa>
void run_simd(const VerifyParams& params);
void run_cuda(const VerifyParams& params, Gpu& gpu);

}  // namespace fd
