// The floor of the tokens that top-k, top-p and min-p keep. A draw never needs it, since it asks
// only about its winner, but a description of the distribution does.
#pragma once

#include "ops/sampling/draw.h"

namespace fd {

// The lowest floor, from `floor` up, whose tokens all have at least this log weight.
FD_SHARED Key floor_of_weight(LogitWeights weights, float least_log_weight, Key floor) {
  uint32_t low = kLowestLevel, high = level_of(weights.best);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    const bool is_heavy = weights.log_weight(value_at(middle)) >= least_log_weight;
    low = is_heavy ? low : middle + 1;
    high = is_heavy ? middle : high;
  }
  return greater(Key{low} << kIdBits, floor);
}

// Halves a range whose lower end admits enough mass and whose upper end does not, until one token
// lies between them. That is the last which top-p keeps.
template <class Row>
FD_TWIN Key floor_of_top_p(Row& row, LogitWeights weights, const TopPRule& rule) {
  Key low = floor_of_weight(weights, -kMassBits - 2, rule.mass_floor), high = rule.best + 1;
  Mass low_mass = row.weigh(low, weights), high_mass = 0;
  const double enough = rule.p * static_cast<double>(low_mass);
  for (int round = 0; high - low > 1; ++round) {
    if (static_cast<float>(low_mass - high_mass) + 1 < 1.9f * weights.mass(value_of(low))) break;
    // Half of all keys lie near zero, so values are halved first. Only keys can part ties.
    constexpr int kRoundsByValue = 24;
    Key middle = floor_at(value_of(low) / 2 + value_of(high) / 2);
    if (round >= kRoundsByValue || middle <= low || middle >= high) middle = low + (high - low) / 2;
    const Mass mass = row.weigh(middle, weights);
    if (static_cast<double>(mass) >= enough) {
      low = middle, low_mass = mass;
    } else {
      high = middle, high_mass = mass;
    }
  }
  return low;
}

// `best` is finite. On a GPU the row must be alone if there is a top-k.
template <class Row>
FD_TWIN Key floor_of_kept(Row& row, Key best, const DrawOptions& options) {
  const LogitWeights weights(value_of(best), options.temperature);
  Key floor = options.top_k > 0 ? kth_key(row, options.top_k, best) : kLowestFloor;
  if (options.top_p < 1) floor = floor_of_top_p(row, weights, {best, floor, options.top_p});
  return options.min_p > 0 ? floor_of_weight(weights, options.least_log_weight(), floor) : floor;
}

}  // namespace fd
