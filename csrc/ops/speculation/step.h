// FastDeploy's ops after the draw of a speculative step: accept drafts, look for stop sequences,
// and record what was accepted. A thread decides all of a row.
#pragma once

#include "ops/decode/generated.h"
#include "ops/sampling/clocks.h"

namespace fd {

// Whether `step + more` has reached `limit`, for any values of those two and a `more` of 0 or more.
FD_SHARED bool reaches(int64_t step, int64_t more, int64_t limit) {
  return step >= limit || static_cast<uint64_t>(more) >= static_cast<uint64_t>(limit) - step;
}

struct AcceptParams {
  // FastDeploy's stand-in for an end token among drafts that are all accepted.
  static constexpr int64_t kHarmlessId = 5;

  Matrix<int64_t> outputs;
  Vector<int32_t> counts;
  Matrix<const int64_t> drafts;
  int64_t logit_rows;
  bool by_candidates;
  Vector<const int64_t> targets;
  Matrix<const int64_t> candidates;
  Matrix<const float> scores;
  Vector<const int32_t> candidate_lens;
  Vector<const float> top_p;
  PerRow<int64_t> seed;
  Vector<const bool> stop_flags, is_blocked;
  Vector<const int32_t> this_time, encoder, first_logits, reasoning;
  Vector<const int64_t> max_dec_len, step_idx;
  EndIds end_ids;
  bool rejects_all, accepts_all;
  Bounds first_logit_bounds;

  FD_SHARED int64_t num_items() const { return outputs.rows; }

  FD_SHARED void process(int64_t row) const {
    int64_t count = 0;
    if (row < this_time.size && !stop_flags[row] && !is_blocked[row]) count = emit(row);
    counts.set(row, static_cast<int32_t>(count));
    for (; count < outputs.cols; ++count) outputs[row].set(count, -1);
  }

  FD_SHARED int64_t emit(int64_t row) const {
    const bool takes_drafts = !rejects_all && encoder[row] == 0 && reasoning[row] != 1;
    const int64_t num_drafts = takes_drafts ? lesser<int64_t>(this_time[row], drafts.cols) - 1 : 0;
    for (int64_t place = 0;; ++place) {
      const int64_t source = first_logit_bounds.check(first_logits[row]) + place;
      if (!within(source, logit_rows)) return place;
      int64_t token = place < num_drafts ? drafts[row][place + 1] : -1;
      const bool is_accepted = place < num_drafts && (accepts_all || agrees(source, token));
      if (!is_accepted) token = by_candidates ? draw(row, place, source) : targets[source];
      if (is_accepted && accepts_all && end_ids.has(token)) token = kHarmlessId;
      const bool is_end = end_ids.has(token);
      const bool is_too_long = !is_end && reaches(step_idx[row], place + 1, max_dec_len[row]);
      outputs[row].set(place, is_too_long ? end_ids[0] : token);
      if (is_end || is_too_long || !is_accepted) return place + 1;
    }
  }

  FD_SHARED int64_t num_candidates(int64_t source) const {
    return clamped(candidate_lens[source], candidates.cols);
  }

  FD_SHARED bool agrees(int64_t source, int64_t draft) const {
    if (!by_candidates) return draft == targets[source];
    return EndIds{{candidates[source].data, num_candidates(source), candidates.col_stride}}.has(
        draft);
  }

  FD_SHARED int64_t draw(int64_t row, int64_t place, int64_t source) const {
    const bool shares_seed = seed.values.data == nullptr || seed.values.stride == 0;
    const Clocks clocks{static_cast<uint64_t>(seed[row]),
                        static_cast<uint64_t>(step_idx[row]) + place,
                        shares_seed ? static_cast<uint32_t>(row) : 0};
    const float target = clocks.uniform(0) * top_p[row];
    float sum = 0;
    for (int64_t i = 0; i < num_candidates(source); ++i) {
      if ((sum += scores[source][i]) >= target) return candidates[source][i];
    }
    return candidates[source][0];
  }
};

struct AcceptedStopParams {
  Matrix<int64_t> accepted;
  Vector<int32_t> counts;
  Generated<const int64_t> generated;
  Vector<const int64_t> step_idx, min_tokens;
  Vector<const bool> stop_flags;
  StopSequences sequences;
  EndIds end_ids;
  Bounds count_bounds, step_bounds;

  FD_SHARED int64_t num_items() const { return accepted.rows; }

  FD_SHARED void process(int64_t row) const {
    const Vector<const int64_t> history = generated[row];
    const int64_t step = step_bounds.check(step_idx[row]),
                  count = clamped(count_bounds.check(counts[row]), accepted.cols);
    if (stop_flags[row] || !step_bounds.alarm.check(within(step, history.size + 1))) return;
    if (step + count < min_tokens[row]) return;
    const auto token_at = [&](int64_t i) {
      return i < step ? history[i] : accepted[row][i - step];
    };
    for (int64_t place = 0; place < greater<int64_t>(count, 1); ++place) {
      if (!sequences.end(row, step + place, token_at)) continue;
      accepted[row].set(place, end_ids[0]);
      return counts.set(row, static_cast<int32_t>(place + 1));
    }
  }
};

struct RecordParams {
  Vector<bool> stop_flags;
  Vector<const bool> is_paused;
  Vector<int32_t> this_time, encoder, decoder, counts;
  Matrix<int64_t> inputs, outputs;
  Generated<int64_t> generated;
  Vector<int64_t> step_idx;
  Vector<const int64_t> max_dec_len;
  EndIds end_ids;
  Bounds count_bounds, step_bounds, encoder_bounds, decoder_bounds;
  Vector<bool> is_busy;

  FD_SHARED int64_t num_items() const { return stop_flags.size; }
  FD_SHARED void report(int64_t running) const { is_busy.set(0, running > 0); }

  // Returns whether the row still runs.
  FD_SHARED bool process(int64_t row) const {
    if (!stop_flags[row] && !is_paused[row]) return record(row);
    if (row >= this_time.size) return false;
    stop_flags.set(row, true);
    this_time.set(row, 0), encoder.set(row, 0), decoder.set(row, 0), counts.set(row, 0);
    return false;
  }

  FD_SHARED bool record(int64_t row) const {
    const Vector<int64_t> history = generated[row];
    const int64_t step = clamped(step_bounds.check(step_idx[row]), INT32_MAX),
                  offered = clamped(count_bounds.check(counts[row]), outputs.cols);
    step_bounds.alarm.check(step <= history.size);
    int64_t count = 0;
    bool ends = false;
    for (; count < offered && !ends; ++count) {
      int64_t token = outputs[row][count];
      if (!(ends = end_ids.has(token)) && step + count + 1 >= max_dec_len[row]) {
        outputs[row].set(count, token = end_ids[0]);
        ends = true;
      }
      if (step + count < history.size) history.set(step + count, token);
      inputs[row].set(0, token);
    }
    counts.set(row, static_cast<int32_t>(count));
    step_idx.set(row, step + count);
    if (ends) stop_flags.set(row, true);
    const int64_t prompt = encoder_bounds.check(encoder[row]),
                  past = decoder_bounds.check(decoder[row]);
    const int64_t growth = prompt > 0 ? prompt : past > 0 ? count : 0;
    decoder.set(row, static_cast<int32_t>(past + growth));
    encoder.set(row, lesser(encoder[row], 0));
    return !ends;
  }
};

}  // namespace fd
