// The phases of row.h on the CPU. After the scan, each visits only the tiles whose peak matters, or
// only the list once that holds every token in question.
#pragma once

#include "cpu/threads.h"
#include "ops/sampling/cpu_scan.h"

namespace fd {
namespace {

class CpuRow {
 public:
  explicit CpuRow(const RowsShape& shape)
      : tiles_(shape),
        peaks_(uninitialised<float>(shape.max_tiles() + kLanes)),
        summits_(uninitialised<float>(shape.max_tiles() + kLanes)) {}

  Key scan(const RowInput& input) {
    tiles_.open(input);
    num_tiles_ = input.num_tiles();
    listed_from_ = kNothingListed;
    if (!find_peaks(tiles_, peaks_.get())) return best_ = kNanKey;
    Floats highest = splat(-kInfinity);
    for (int tile = 0; tile < num_tiles_; tile += kLanes) highest = max_lanes(peaks(tile), highest);
    const float value = max_of(highest);
    if (value == -kInfinity) return best_ = kNoKey;

    int tile = 0;
    while (lanes_at_least(peaks(tile), splat(value)) == 0) tile += kLanes;
    tile += lowest_bit(lanes_at_least(peaks(tile), splat(value)));
    const int id = tiles_.first_id(tile) + lowest_bit(at_least(tiles_.read(tile), value));
    return best_ = key_of(value, id);
  }

  bool continue_alone() const { return true; }
  bool leads() const { return true; }

  template <class T, int kCount>
  void look_up(const PerRow<T> (&options)[kCount], int64_t item, T (&values)[kCount]) const {
    for (int i = 0; i < kCount; ++i) values[i] = options[i][item];
  }

  template <class T>
  T keep(const T& value) const {
    return value;
  }

  template <class Body>
  void for_each(int64_t count, Body body) const {
    for (int64_t i = 0; i < count; ++i) body(i);
  }

  int count(Key floor) {
    int count = 0;
    for_each_tile(floor,
                  [&](int, const float*, TileBits admitted) { count += count_bits(admitted); });
    return count;
  }

  template <class Weights>
  Mass weigh(Key floor, const Weights weights) {
    Mass total = 0;
    typename Weights::template Sum<Floats> sum;
    int terms = 0;
    const auto carry = [&] {
      total += sum.total();
      sum = {};
      terms = 0;
    };
    if (floor >= listed_from_) {
      static_assert(kListSize / kLanes <= kSumCapacity);
      for_each_listed(floor, [&](const Key*, Floats values, LaneBits admitted) {
        sum.add(choose(admitted, weights.mass(values), Floats{}));
      });
    } else {
      for_each_tile(floor, [&](int, const float* values, TileBits admitted) {
        FD_UNROLL
        for (int i = 0; i < kTileSize; i += kLanes) {
          sum.add(choose(admitted >> i, weights.mass(load_floats(values + i)), Floats{}));
        }
        if ((terms += kVectorsPerTile) == kSumCapacity) carry();
      });
    }
    carry();
    return total;
  }

  template <class Weights>
  Entrant race(Key floor, const Track<Weights>& track) {
    Entrant leader;
    if (best_ < floor) return leader;
    track.enter(best_, kInfinity, leader);
    if (floor >= listed_from_) return race_list(floor, track, leader);
    const Cut cut(floor);
    for (int first = 0; first < num_tiles_; first += kLanes) {
      LaneBits live = lanes_at_least(peaks(first), splat(cut.value));
      if (live == 0) continue;
      const Words tile_numbers = Words(lane_index() + first + tiles_.input().first_tile());
      const auto draws = track.clocks.philox(tile_numbers, multiply_high_lanes);
      const Floats luck = Clocks::luck_bound<Floats>(draws.first);
      const Floats log_weights = track.weights.log_weight(peaks(first));
      live &= lanes_at_least(log_weights, splat(track.least_log_weight));
      live &= lanes_at_least(log_weights + luck, splat(leader.score));
      for_each_bit(live, [&](int lane) {
        if (log_weights[lane] + luck[lane] < leader.score) return;
        race_tile(first + lane, draws.second[lane] % kTileSize, luck[lane], cut, track, leader);
      });
    }
    return leader;
  }

  // The k-th highest summit would do, but a few more survivors cost less than finding it exactly.
  Key floor_from_peaks(int k) {
    if (k > num_tiles_) return kLowestFloor;
    const int num_summits = find_summits(k);
    uint32_t low = kLowestLevel, high = level_of_key(best_) + 1;
    while (high - low > 1) {
      const uint32_t middle = low + (high - low) / 2;
      const Floats value = splat(value_at(middle));
      int count = 0;
      for (int i = 0; i < num_summits; i += kLanes) {
        count += count_lanes(lanes_at_least(load_floats(summits_.get() + i), value));
      }
      if (count >= k && count <= k + k / 8) return last_tie(make_key(middle, 0));
      (count >= k ? low : high) = middle;
    }

    // Many peaks tie. Lower ids rank first, so the first k tiles that reach the tie are enough.
    for (int tile = 0; tile < num_tiles_; ++tile) {
      if (peaks_[tile] >= value_at(low) && --k == 0) {
        return make_key(low, tiles_.first_id(tile) + kTileSize - 1);
      }
    }
    return kLowestFloor;
  }

  Census collect(KeyRange range) {
    const Cut too_high(range.end);
    const bool has_end = range.end <= best_;
    int above = 0, within = 0, size = 0;
    for_each_tile(range.floor, [&](int tile, const float* values, TileBits admitted) {
      const int first_id = tiles_.first_id(tile);
      if (has_end) {
        const TileBits higher = admitted_by(too_high, values, first_id);
        above += count_bits(higher);
        admitted &= ~higher;
      }
      // The list's next key is the one that has size * spacing before it.
      const int end = within + count_bits(admitted);
      for (; size * range.spacing < end && size < kListSize; ++size) {
        for (; within < size * range.spacing; ++within) admitted &= admitted - 1;
        const int i = lowest_bit(admitted);
        list_[size] = key_of(values[i], first_id + i);
      }
      within = end;
    });
    list_size_ = size;
    listed_from_ = !has_end && size == within ? range.floor : kNothingListed;
    return {above, within};
  }

  Key listed(int rank) {
    std::nth_element(list_, list_ + list_size_ - rank, list_ + list_size_);
    return list_[list_size_ - rank];
  }

  template <class Emit>
  void rank_list(Emit emit) {
    std::sort(list_, list_ + list_size_);
    for (int rank = 0; rank < list_size_; ++rank) emit(rank, list_[list_size_ - 1 - rank]);
  }

 private:
  static FD_SHARED TileBits at_least(const float* values, float least) {
    TileBits bits = 0;
    FD_UNROLL
    for (int i = 0; i < kTileSize; i += kLanes) {
      bits |= TileBits{lanes_at_least(load_floats(values + i), splat(least))} << i;
    }
    return bits;
  }

  static FD_SHARED TileBits admitted_by(const Cut& cut, const float* values, int first_id) {
    const int ties = cut.last_id + 1 - first_id;
    const TileBits bits = at_least(values, ties >= kTileSize ? cut.value : cut.next_value);
    if (ties <= 0 || ties >= kTileSize) return bits;
    return bits | (at_least(values, cut.value) & ((TileBits{1} << ties) - 1));
  }

  FD_SHARED Floats peaks(int first_tile) const { return load_floats(peaks_.get() + first_tile); }

  // A summit is the highest of several peaks. With eight times k of them, few of the best k peaks
  // share one. They are dealt out in turn, since likely tokens crowd the low ids.
  int find_summits(int k) {
    const int count = ceil_div(lesser(8 * k, num_tiles_), kLanes) * kLanes;
    for (int i = 0; i < count; i += kLanes) {
      Floats highest = peaks(i);
      for (int tile = i + count; tile < num_tiles_; tile += count) {
        highest = max_lanes(peaks(tile), highest);
      }
      store_lanes(summits_.get() + i, highest);
    }
    return count;
  }

  // Calls body(keys, their values, those that `floor` admits) for each vector of the list.
  template <class Body>
  FD_SHARED void for_each_listed(Key floor, Body body) const {
    for (int first = 0; first < list_size_; first += kLanes) {
      Key keys[kLanes];
      float values[kLanes];
      LaneBits admitted = 0;
      for (int lane = 0; lane < kLanes; ++lane) {
        keys[lane] = list_[lesser(first + lane, list_size_ - 1)];
        values[lane] = value_of(keys[lane]);
        admitted |= LaneBits{first + lane < list_size_ && keys[lane] >= floor} << lane;
      }
      if (admitted != 0) body(keys, load_floats(values), admitted);
    }
  }

  // Calls body(tile, its values, the ids that `floor` admits) for each tile that may have some.
  template <class Body>
  FD_SHARED void for_each_tile(Key floor, Body body) {
    const Cut cut(floor);
    for (int first = 0; first < num_tiles_; first += kLanes) {
      const float least = cut.least_for(tiles_.first_id(first));
      for (LaneBits live = lanes_at_least(peaks(first), splat(least)); live; live &= live - 1) {
        const int tile = first + lowest_bit(live);
        const float* values = tiles_.read(tile);
        body(tile, values, admitted_by(cut, values, tiles_.first_id(tile)));
      }
    }
  }

  template <class Weights>
  void race_tile(int tile, int holder, float luck, const Cut& cut, const Track<Weights>& track,
                 Entrant& leader) {
    const float* values = tiles_.read(tile);
    const int first_id = tiles_.first_id(tile);
    TileBits hopeful = 0;
    for (int i = 0; i < kTileSize; i += kLanes) {
      const Floats bounds = track.weights.log_weight(load_floats(values + i)) + luck;
      hopeful |= TileBits{lanes_at_least(bounds, splat(leader.score))} << i;
    }
    hopeful &= admitted_by(cut, values, first_id);
    // The holder goes first: its score often rules out the rest.
    const auto enter = [&](int i) { track.enter(key_of(values[i], first_id + i), luck, leader); };
    for_each_bit(hopeful & TileBits{1} << holder, enter);
    for_each_bit(hopeful & ~(TileBits{1} << holder), enter);
  }

  template <class Weights>
  Entrant race_list(Key floor, const Track<Weights>& track, Entrant leader) const {
    for_each_listed(floor, [&](const Key* keys, Floats values, LaneBits admitted) {
      Words tile_numbers{};
      for (int lane = 0; lane < kLanes; ++lane) tile_numbers[lane] = id_of(keys[lane]) / kTileSize;
      const auto draws = track.clocks.philox(tile_numbers, multiply_high_lanes);
      const Floats luck = Clocks::luck_bound<Floats>(draws.first);
      admitted &= lanes_at_least(track.weights.log_weight(values) + luck, splat(leader.score));
      for_each_bit(admitted, [&](int lane) { track.enter(keys[lane], luck[lane], leader); });
    });
    return leader;
  }

  CpuTiles tiles_;
  const std::unique_ptr<float[]> peaks_;  // padded to whole vectors with -inf
  const std::unique_ptr<float[]> summits_;
  int num_tiles_ = 0, list_size_ = 0;
  Key best_ = kNoKey;
  Key listed_from_ = kNothingListed;  // the list has every key from here up
  Key list_[kListSize];
};

// Calls `job.process(item, row)` for each of its items, on threads.
template <class Job>
void process_rows(const Job& job) {
  const RowsShape shape = job.shape();
  parallel_for(shape.rows, 4 * shape.width + 8 * shape.edited_ids, [&](int64_t begin, int64_t end) {
    CpuRow row(shape);
    for (int64_t item = begin; item < end; ++item) job.process(item, row);
  });
}

}  // namespace
}  // namespace fd
