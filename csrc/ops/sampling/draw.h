// Steps 4 to 8 of sampling, for a row on any device or spread over ranks.
#pragma once

#include "ops/sampling/row.h"

namespace fd {

struct DrawOptions {
  float temperature, top_p, min_p;
  int top_k;  // 0 keeps all
  Clocks clocks;

  FD_SHARED bool is_greedy() const { return temperature == 0 || top_p == 0 || top_k == 1; }

  FD_SHARED float least_log_weight() const {
    return min_p == 0 ? -kInfinity : exact_log2<32>(min_p * 0x1p32f);  // min_p may be subnormal
  }

  // Only this case weighs the whole row, which is worth sharing among GPU blocks.
  FD_SHARED bool weighs_row() const { return top_p < 1 && top_k == 0 && !is_greedy(); }
};

struct TopPRule {
  Key best;
  Key mass_floor;  // `p` is a part of the mass from here up
  float p;
};

// Whether top-p keeps a token, from the exact mass of those that rank before it.
FD_SHARED bool is_inside_top_p(Mass before, Mass total, float p) {
  return static_cast<double>(before) < p * static_cast<double>(total);
}

// Says which tokens top-p keeps. The answer is always that of the
// exact masses, but about 99 in 100 are clear from estimates.
template <class Row, class Weights>
class TopP {
 public:
  FD_TWIN TopP(Row& row, const Weights& weights, const TopPRule& rule)
      : row_(row), weights_(weights), rule_(rule), is_partial_(rule.mass_floor == kLowestFloor) {}

  // Whether it keeps a token that comes straight after those from `floor` up.
  FD_TWIN bool keeps_next(Key floor) {
    // It does if before * (1 - p) < after * p.
    const float before = estimate(floor), bar = before * (1 - rule_.p);
    while (true) {
      if (rough_total_ == 0) {
        rough_total_ = estimate(is_partial_ ? weights_.likely_floor() : rule_.mass_floor);
      }
      const float after = rough_total_ - before,
                  rounding = rough_total_ * Rough<Weights>::kMostRounding;
      if (bar * Rough<Weights>::kMostFactor < (after - rounding) * rule_.p) return true;
      if (!is_partial_) {
        return bar <= (after + rounding) * rule_.p * Rough<Weights>::kMostFactor &&
               keeps_next_exactly(floor);
      }
      is_partial_ = false;
      rough_total_ = 0;
    }
  }

 private:
  FD_TWIN float estimate(Key floor) {
    return static_cast<float>(row_.weigh(floor, Rough<Weights>{weights_}));
  }

  FD_TWIN bool keeps_next_exactly(Key floor) {
    const Mass total = row_.weigh(rule_.mass_floor, weights_);
    return is_inside_top_p(row_.weigh(floor, weights_), total, rule_.p);
  }

  Row& row_;
  const Weights& weights_;
  const TopPRule& rule_;
  // A row's likely tokens lie in few tiles and hold most of its mass, so their sum settles most
  // draws. The rest is weighed only if it could matter.
  bool is_partial_;
  float rough_total_ = 0;
};

// Races until the winner is inside top-p. A winner outside it takes every lower rank with it, so
// each round leaves a part of the mass that is uniform in size: 1 + ln(1 / top_p) rounds on
// average.
//
// `first_above(key)` is the floor of the tokens that count as ranked before `key`.
template <class Row, class Weights, class FirstAbove>
FD_TWIN Key race_within_top_p(Row& row, const Track<Weights>& track, Key floor,
                              const TopPRule& given, FirstAbove first_above) {
  const TopPRule& rule = row.keep(given);
  TopP<Row, Weights> top_p(row, track.weights, rule);
  while (true) {
    const Key winner = row.race(floor, track).key;
    floor = first_above(winner);
    if (rule.p == 1 || floor > rule.best || top_p.keeps_next(floor)) return winner;
  }
}

// `best` is what the row's scan returned. `find_kth(k)` gives its k-th key.
template <class Row, class FindKth>
FD_TWIN int64_t draw(Row& row, Key best, const DrawOptions& options, FindKth find_kth) {
  if (!is_token(best)) return -1;
  if (options.is_greedy() || value_of(best) == kInfinity) return id_of(best);

  const auto& track = row.keep(Track<LogitWeights>{
      {value_of(best), options.temperature}, options.clocks, options.least_log_weight()});
  const Key floor = options.top_k > 0 ? find_kth(options.top_k) : kLowestFloor;
  return id_of(race_within_top_p(row, track, floor, {best, floor, options.top_p},
                                 [](Key key) { return key + 1; }));
}

}  // namespace fd
