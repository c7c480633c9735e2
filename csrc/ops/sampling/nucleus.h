// Paddle's top_p_sampling and FastDeploy's top_p_candidates. Both walk a row of probabilities from
// its likeliest token down, until the sum reaches top_p, whatever the whole row sums to.
#pragma once

#include "core/alarm.h"
#include "ops/sampling/probabilities.h"

namespace fd {

struct TruncatedParams {
  AnyMatrix probs;
  PerRow<float> top_p;
  PerRow<int64_t> seed;
  bool rows_share_seed;
  AnyVector scores;
  Vector<int64_t> ids;

  RowsShape shape() const { return {probs.rows, probs.cols}; }

  template <class Row>
  FD_TWIN void process(int64_t item, Row& row) const {
    const Key best = row.scan({probs[item]});
    const Key drawn = has_mass(best) && top_p[item] >= 0 ? draw(item, row, best) : kNoKey;
    if (!row.leads()) return;
    ids.set(item, drawn == kNoKey ? -1 : id_of(drawn));
    scores.set_real(item, drawn == kNoKey ? 0 : value_of(drawn));
  }

  // The token at the cut has only the part of its mass below top_p, and the likeliest token gets
  // what a row lacks of top_p.
  template <class Row>
  FD_TWIN Key draw(int64_t item, Row& row, Key best) const {
    if (value_of(best) >= top_p[item]) return best;
    const uint32_t stream = rows_share_seed ? static_cast<uint32_t>(item) : 0;
    const auto& track = row.keep(Track<ProbabilityWeights>{
        {value_of(best)}, {static_cast<uint64_t>(seed[item]), 0, stream}});
    const auto mass_from = [&](Key floor) {
      return static_cast<float>(row.weigh(floor, track.weights)) / (Mass{1} << kMassBits) *
             track.weights.best;
    };
    // The likely tokens' mass is nearly always enough.
    for (Key floor = track.weights.likely_floor();; floor = kLowestFloor) {
      if (mass_from(floor) >= track.clocks.uniform(0) * top_p[item]) break;
      if (floor == kLowestFloor) return best;
    }
    for (Key floor = kPositiveFloor;;) {
      const Key winner = row.race(floor, track).key;
      floor = winner + 1;
      const float before = mass_from(floor), own = value_of(winner), p = top_p[item];
      // The token at the cut wins own / (before + own) of the races that it should win
      // (p - before) / p of. Clocks have no memory, so if it is dropped the rest race fairly.
      if (before + own <= p || track.clocks.uniform(1) * own * p <= (p - before) * (before + own)) {
        return winner;
      }
    }
  }
};

// A row's likeliest tokens, with -1 for those that it lacks. CutCandidates then finishes them.
struct CandidatesParams {
  AnyMatrix probs, scores;
  Matrix<int64_t> ids;

  RowsShape shape() const { return {probs.rows, probs.cols}; }

  template <class Row>
  FD_TWIN void process(int64_t item, Row& row) const {
    const Key best = row.scan({probs[item]});
    if (!row.continue_alone()) return;
    const int wanted = static_cast<int>(ids.cols);
    const auto emit = [&](int rank, Key key) { ids[item].set(rank, id_of(key)); };
    const int found = is_token(best) ? emit_top(row, wanted, best, emit) : 0;
    row.for_each(wanted - found, [&](int64_t i) { ids[item].set(found + i, -1); });
  }
};

struct CutCandidates : CandidatesParams {
  AnyVector top_p;
  Vector<const int32_t> sequences;
  Bounds sequence_bounds;
  Vector<int32_t> lengths;

  FD_SHARED int64_t num_items() const { return probs.rows; }

  FD_SHARED void process(int64_t item) const {
    const int64_t sequence = sequence_bounds.check(sequences[item]);
    bool is_open = within(sequence, top_p.size);
    int length = 0;
    float sum = 0;
    for (int64_t rank = 0; rank < ids.cols; ++rank) {
      is_open = is_open && ids[item][rank] >= 0;
      const float score = is_open ? probs[item].real(ids[item][rank]) : 0;
      scores[item].set_real(rank, score);
      if (!is_open) ids[item].set(rank, 0);
      length += is_open;
      is_open = is_open && !((sum += score) >= top_p.real(sequence));
    }
    lengths.set(item, length);
  }
};

template <Isa>
void run_simd(const TruncatedParams& params);
void run_cuda(const TruncatedParams& params, Gpu& gpu);

template <Isa>
void run_simd(const CandidatesParams& params);
void run_cuda(const CandidatesParams& params, Gpu& gpu);

}  // namespace fd
