// The log-probabilities and ranks of given tokens, and the likeliest tokens, in the distribution
// that `options` make of a row. Under plain_options that is the raw one.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/sampling/kept.h"
#include "ops/sampling/options.h"

namespace fd {

struct Distribution {
  Key best, floor;
  float temperature, log_total;

  FD_SHARED float logprob(Key key) const {
    if (key < floor) return -kInfinity;
    // Halves cannot overflow, and a huge temperature may bring their difference back into range.
    const float part = value_of(key) - value_of(best) == -kInfinity ? 0.5f : 1;
    const float gap = value_of(key) * part - value_of(best) * part;
    return (key == best ? 0 : gap / (temperature * part)) - log_total;
  }
};

struct LogprobsParams {
  AnyMatrix logits, ids;
  SampleOptions options;
  bool infinity_wins;  // as in a draw; otherwise a row with +inf is no distribution
  float for_padding;   // the log-probability of an id outside the vocabulary
  Matrix<float> logprob;
  Matrix<int64_t> rank, top_ids;
  Matrix<float> top_logprobs;

  RowsShape shape() const { return {logits.rows, logits.cols, options.num_edited_ids()}; }

  template <class Row>
  FD_TWIN void process(int64_t item, Row& row) const {
    RowInput input{logits[item]};
    DrawOptions given;
    const bool is_valid = options.read(row, item, {}, given, input.edits);
    const DrawOptions& cuts = row.keep(given);
    const Key best = is_valid ? row.scan(input) : kNoKey;
    const bool exists = is_token(best) && (infinity_wins || value_of(best) < kInfinity);
    if (cuts.top_k > 0 && !row.continue_alone()) return;
    const Distribution& distribution = row.keep(measure(row, exists ? best : kNoKey, cuts));

    for (int64_t column = 0; column < ids.cols; ++column) {
      const int64_t id = ids[item].integer(column);
      float result = within(id, logits.cols) ? kNan : for_padding;
      int place = 0;
      if (exists && within(id, logits.cols)) {
        const Key key = key_of(row.value(static_cast<int>(id)), static_cast<int>(id));
        place = row.count(key + 1) + 1;
        result = distribution.logprob(key);
      }
      if (!row.leads()) continue;
      logprob[item].set(column, result);
      rank[item].set(column, place);
    }
    if (top_ids.cols > 0 && row.continue_alone()) list_likeliest(item, row, distribution, cuts);
  }

 private:
  template <class Row>
  FD_TWIN static Distribution measure(Row& row, Key best, const DrawOptions& cuts) {
    if (best == kNoKey || cuts.is_greedy() || value_of(best) == kInfinity)
      return {best, best, 1, 0};
    const Key floor = floor_of_kept(row, best, cuts);
    const Mass total = row.weigh(floor, LogitWeights(value_of(best), cuts.temperature));
    const float log2_total = exact_log2(static_cast<float>(total) / (Mass{1} << kMassBits));
    return {best, floor, cuts.temperature, log2_total * 0.693147181f};
  }

  template <class Row>
  FD_TWIN void list_likeliest(int64_t item, Row& row, const Distribution& distribution,
                              const DrawOptions& cuts) const {
    const int wanted = static_cast<int>(top_ids.cols);
    int found = distribution.best == kNoKey ? 0 : wanted;
    // After a top-k, the count's barrier also lets every warp finish with the list.
    if (found > 0 && (distribution.floor > kLowestFloor || cuts.top_k > 0)) {
      found = lesser(found, row.count(distribution.floor));
    }
    if (found > 0) {
      found = emit_top(row, found, distribution.best, [&](int column, Key key) {
        top_ids[item].set(column, id_of(key));
        top_logprobs[item].set(column, distribution.logprob(key));
      });
    }
    row.for_each(wanted - found, [&](int64_t i) {
      top_ids[item].set(found + i, -1);
      top_logprobs[item].set(found + i, -kInfinity);
    });
  }
};

template <Isa>
void run_simd(const LogprobsParams& params);
void run_cuda(const LogprobsParams& params, Gpu& gpu);

}  // namespace fd
