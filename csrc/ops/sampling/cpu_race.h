// The race of clocks on the CPU.
#pragma once

#include <utility>

#include "ops/sampling/cpu_tiles.h"

namespace fd {
namespace {

// Runs entrants a vector at a time, since one clock costs nearly as much as a vector of them.
template <class Weights>
class Heat {
 public:
  explicit Heat(const Track<Weights>& track) : track_(track) {}

  // The best score so far. Entrants who are still waiting do not count yet.
  float pace() const { return leader_.score; }

  FD_SHARED void enter(float value, int id) {
    values_[waiting_] = value;
    ids_[waiting_] = id;
    if (++waiting_ == kLanes) run();
  }

  // Runs those who wait, and returns the leader.
  __attribute__((noinline)) Entrant run() {
    if (waiting_ == 0) return leader_;
    const Floats log_weights = track_.weights.log_weight(load_floats(values_));
    const Floats scores = log_weights + track_.clocks.template luck<Floats>(load_lanes<Words>(ids_),
                                                                            multiply_high_lanes);
    const LaneBits ahead = ((1u << std::exchange(waiting_, 0)) - 1) &
                           lanes_at_least(log_weights, splat(track_.least_log_weight)) &
                           lanes_at_least(scores, splat(pace()));
    // Only the highest score can lead, but ties may share it.
    const float highest = max_of(choose(ahead, scores, splat(-kInfinity)));
    for (LaneBits top = ahead & lanes_at_least(scores, splat(highest)); top; top &= top - 1) {
      const Entrant entrant{highest, key_of(values_[lowest_bit(top)], ids_[lowest_bit(top)])};
      if (leader_ < entrant) leader_ = entrant;
    }
    return leader_;
  }

 private:
  const Track<Weights>& track_;
  Entrant leader_;
  int waiting_ = 0;
  float values_[kLanes] = {};
  int ids_[kLanes] = {};
};

// A race among the tokens that `cut` admits, which reads only the tiles that could hold its winner.
template <class Weights>
struct TileRace {
  CpuTiles& tiles;
  const float* const peaks;
  float* const luck;  // each tile's bound, which later races with higher floors can keep
  const Cut cut;
  const Track<Weights>& track;
  Heat<Weights>& heat;
  const int num_tiles = tiles.input().num_tiles();

  void bound_luck() const {
    const Clocks clocks = track.clocks;
    for (int first = 0; first < num_tiles; first += kLanes) {
      Floats bound{};
      if (lanes_at_least(load_floats(peaks + first), least_from(first)) != 0) {
        const auto draws = clocks.philox(numbers_of(lane_index() + first), multiply_high_lanes);
        bound = Clocks::luck_bound<Floats>(draws.first);
      }
      store_lanes(luck + first, bound);
    }
  }

  Entrant run(Key best) const {
    heat.enter(value_of(best), id_of(best));
    set_pace();
    for (int first = 0; first < num_tiles; first += kLanes) {
      for_each_bit(lanes_at_least(hopes(first), splat(heat.pace())),
                   [&](int lane) { enter_tile(first + lane); });
    }
    return heat.run();
  }

  FD_SHARED Floats least_from(int tile) const { return splat(cut.least_for(tiles.first_id(tile))); }
  FD_SHARED Words numbers_of(Ints own) const { return Words(own + tiles.input().first_tile()); }

  // More than any score in each of the tiles from `first` on, or NaN where none is in the race.
  FD_SHARED Floats hopes(int first) const {
    const Floats some = load_floats(peaks + first), log_weights = track.weights.log_weight(some);
    const auto is_live = (some >= least_from(first)) & (log_weights >= track.least_log_weight);
    return is_live ? log_weights + load_floats(luck + first) : splat(kNan);
  }

  // Finds a score to beat, among the holders of each lane's most hopeful tile.
  void set_pace() const {
    Floats highest = splat(-kInfinity);
    Ints chosen{};
    for (int first = 0; first < num_tiles; first += kLanes) {
      const Floats hope = hopes(first);
      chosen = hope > highest ? lane_index() + first : chosen;
      highest = max_lanes(hope, highest);
    }
    const Words numbers = numbers_of(chosen);
    const Words holders =
        Clocks::holder(numbers, track.clocks.philox(numbers, multiply_high_lanes));
    for (int lane = 0; lane < kLanes; ++lane) {
      const float value = tiles.read(chosen[lane])[holders[lane] % kTileSize];
      if (value >= cut.least_for(holders[lane])) heat.enter(value, holders[lane]);
    }
    heat.run();
  }

  void enter_tile(int tile) const {
    const float* values = tiles.read(tile);
    const int first_id = tiles.first_id(tile);
    TileBits hopeful = 0;
    FD_UNROLL
    for (int i = 0; i < kTileSize; i += kLanes) {
      const Floats bounds = track.weights.log_weight(load_floats(values + i)) + luck[tile];
      hopeful |= TileBits{lanes_at_least(bounds, splat(heat.pace()))} << i;
    }
    for_each_bit(hopeful & admitted_by(cut, values, first_id),
                 [&](int i) { heat.enter(values[i], first_id + i); });
  }
};

}  // namespace
}  // namespace fd
