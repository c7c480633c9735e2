// What the raw logits say of a chosen token, and of the likeliest ones.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/sampling/row.h"

namespace fd {

struct LogprobsParams {
  AnyMatrix logits;
  Vector<const int64_t> ids;
  Vector<float> logprob;
  Vector<int64_t> rank;
  Matrix<int64_t> top_ids;
  Matrix<float> top_logprobs;

  RowsShape shape() const { return {logits.rows, logits.cols}; }

  template <class Row>
  FD_TWIN void process(int64_t item, Row& row) const {
    const Key best = row.scan({logits[item]});
    const bool is_distribution = is_token(best) && value_of(best) < kInfinity;
    const int64_t id = ids[item];
    const bool has_id = is_distribution && within(id, logits.cols);
    const float value = has_id ? logits[item].real(id) : 0;

    float log_total = kNan;
    if (is_distribution) {
      const Mass total = row.weigh(kLowestFloor, LogitWeights(value_of(best), 1));
      log_total = exact_log2(static_cast<float>(total) / (Mass{1} << kMassBits)) * 0.693147181f;
    }
    const int place = has_id ? row.count(key_of(value, static_cast<int>(id)) + 1) + 1 : 0;
    if (!row.continue_alone()) return;
    if (row.leads()) {
      logprob.set(item, has_id ? value - value_of(best) - log_total : kNan);
      rank.set(item, place);
    }

    const int wanted = static_cast<int>(top_ids.cols);
    const auto emit = [&](int column, Key key) {
      top_ids[item].set(column, id_of(key));
      top_logprobs[item].set(column, value_of(key) - value_of(best) - log_total);
    };
    const int found = is_distribution && wanted > 0 ? emit_top(row, wanted, best, emit) : 0;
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
