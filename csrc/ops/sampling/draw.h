// Steps 4 to 8 of sampling, for a row on any device or spread over ranks.
#pragma once

#include "ops/sampling/row.h"

namespace fd {

struct DrawOptions {
  float temperature, top_p, min_p;
  int top_k;  // 0 keeps all
  Clocks clocks;

  FD_SHARED bool is_greedy() const { return temperature == 0 || top_p == 0 || top_k == 1; }

  // Only this case weighs the whole row, which is worth sharing among GPU blocks.
  FD_SHARED bool weighs_row() const { return top_p < 1 && top_k == 0 && !is_greedy(); }
};

// Races until the winner is inside top-p. A winner outside it takes every lower rank with it, so
// each round leaves a part of the mass that is uniform in size: 1 + ln(1 / top_p) rounds on
// average.
//
// The mass is that of the tokens from `mass_floor` up.
// `first_above(key)` is the floor of the tokens that count as ranked before `key`.
template <class Row, class Weights, class FirstAbove>
FD_TWIN Key race_within_top_p(Row& row, const Track<Weights>& track, Key best, Key floor,
                              Key mass_floor, float top_p, FirstAbove first_above) {
  // A row's likely tokens lie in few tiles and hold most of its mass, so their sum settles most
  // draws. The rest is weighed only if it could matter.
  Key weighed_floor = mass_floor == kLowestFloor ? track.weights.likely_floor() : mass_floor;
  Mass total = 0;
  while (true) {
    const Key winner = row.race(floor, track).key;
    floor = first_above(winner);
    if (top_p == 1 || floor > best) return winner;
    const double before = static_cast<double>(row.weigh(floor, track.weights));
    while (true) {
      if (total == 0) total = row.weigh(weighed_floor, track.weights);
      if (before < top_p * static_cast<double>(total)) return winner;
      if (weighed_floor == mass_floor) break;
      weighed_floor = mass_floor;
      total = 0;
    }
  }
}

// `best` is what the row's scan returned. `find_kth(k)` gives its k-th key.
template <class Row, class FindKth>
FD_TWIN int64_t draw(Row& row, Key best, const DrawOptions& options, FindKth find_kth) {
  if (!is_token(best)) return -1;
  if (options.is_greedy() || value_of(best) == kInfinity) return id_of(best);

  const Track<LogitWeights> track{
      {value_of(best), options.temperature},
      options.clocks,
      options.min_p < kSmallestNormal ? -kInfinity : exact_log2(options.min_p)};
  const Key floor = options.top_k > 0 ? find_kth(options.top_k) : kLowestFloor;
  return id_of(race_within_top_p(row, track, best, floor, floor, options.top_p,
                                 [](Key key) { return key + 1; }));
}

}  // namespace fd
