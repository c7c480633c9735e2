// The phases of row.h on the CPU. After the scan, each visits only the tiles whose peak matters, or
// only the list once that holds every token in question.
#pragma once

#include <vector>

#include "cpu/threads.h"
#include "ops/sampling/cpu_race.h"
#include "ops/sampling/cpu_scan.h"

namespace fd {
namespace {

class CpuRow {
 public:
  explicit CpuRow(const RowsShape& shape)
      : tiles_(shape),
        peaks_(reserve(2 * (shape.max_tiles() + kTileSize))),
        spare_(peaks_ + shape.max_tiles() + kTileSize) {}

  Key scan(const RowInput& input) {
    tiles_.open(input);
    num_tiles_ = input.num_tiles();
    listed_from_ = kNothingListed;
    has_luck_ = false;
    if (!find_peaks(tiles_, peaks_)) return best_ = kNanKey;
    Floats highest = splat(-kInfinity);
    NanWatch none;
    for (int tile = 0; tile < num_tiles_; tile += kTileSize) {
      highest = max_lanes(fold_tile<false>(peaks_ + tile, nullptr, none), highest);
    }
    const float value = max_of(highest);
    if (value == -kInfinity) return best_ = kNoKey;

    int tile = 0;
    while (at_least(peaks_ + tile, value) == 0) tile += kTileSize;
    tile += lowest_bit(at_least(peaks_ + tile, value));
    const int id = tiles_.first_id(tile) + lowest_bit(at_least(tiles_.read(tile), value));
    return best_ = key_of(value, id);
  }

  bool continue_alone() const { return true; }
  bool leads() const { return true; }
  int width() const { return static_cast<int>(tiles_.input().values.size); }

  float value(int id) {
    const int place = id - tiles_.first_id(0);
    return tiles_.read(place / kTileSize)[place % kTileSize];
  }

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
    const Cut cut(floor);
    for_each_tile(cut, [&](int first_id, const float* values) {
      count += count_bits(admitted_by(cut, values, first_id));
    });
    return count;
  }

  template <class Weights>
  Mass weigh(Key floor, const Weights weights) {
    constexpr int kSideBySide = 4;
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
      float values[kListSize + kLanes];
      int count = 0;
      for (const Key key : std::span(list_, list_size_)) {
        if (key >= floor) values[count++] = value_of(key);
      }
      store_lanes(values + count, splat(-kInfinity));  // which has no mass
      for (int i = 0; i < count; i += kLanes) sum.add(weights.mass(load_floats(values + i)));
    } else {
      const Cut cut(floor);
      for_each_tile(cut, [&](int first_id, const float* values) {
        // In the one tile where the cut changes, the ties after it are taken out first.
        float cleared[kTileSize];
        if (within(cut.last_id - first_id, kTileSize)) [[unlikely]] {
          for (int i = 0; i < kTileSize; ++i) {
            cleared[i] = values[i] >= cut.least_for(first_id + i) ? values[i] : -kInfinity;
          }
          values = cleared;
        }
        // Weighing a whole row exactly leaves the memory idle for longer than a scan takes.
        if (std::is_same_v<Weights, LogitWeights> && floor == kLowestFloor) {
          tiles_.prefetch_next_row(first_id);
        }
        const Floats least = splat(cut.least_for(first_id));
        decltype(sum) part;  // so that a tile need not wait for the last one's additions
        FD_UNROLL
        for (int first = 0; first < kTileSize; first += kSideBySide * kLanes) {
          Floats some[kSideBySide];
          FD_UNROLL
          for (int i = 0; i < kSideBySide; ++i) some[i] = load_floats(values + first + i * kLanes);
          if constexpr (requires { weights.to_masses(some); }) {
            weights.to_masses(some);
          } else {
            for (Floats& each : some) each = weights.mass(each);
          }
          FD_UNROLL
          for (int i = 0; i < kSideBySide; ++i) {
            part.add(load_floats(values + first + i * kLanes) >= least ? some[i] : Floats{});
          }
        }
        sum.merge(part);
        if ((terms += kVectorsPerTile) == kSumCapacity) carry();
      });
    }
    carry();
    return total;
  }

  template <class Weights>
  Entrant race(Key floor, const Track<Weights>& track) {
    if (best_ < floor) return {};
    Heat heat(track);
    if (floor >= listed_from_) {
      for (const Key key : std::span(list_, list_size_)) {
        if (key >= floor) heat.enter(value_of(key), id_of(key));
      }
      return heat.run();
    }
    TileRace<Weights> race{tiles_, peaks_, spare_, Cut(floor), track, heat};
    if (!std::exchange(has_luck_, true)) race.bound_luck();
    return race.run(best_);
  }

  // The k-th highest summit would do, but a few more survivors cost less than finding it exactly.
  Key floor_from_peaks(int k) {
    if (k > num_tiles_) return kLowestFloor;
    const int num_summits = find_summits(k);
    // Levels are mostly exponents that no logit has, so the search starts from the least of k
    // summits.
    const float least = *std::min_element(spare_, spare_ + k);
    uint32_t low = greater(level_of(least), kLowestLevel), high = level_of_key(best_) + 1;
    while (high - low > 1) {
      const uint32_t middle = low + (high - low) / 2;
      const Floats value = splat(value_at(middle));
      int count = 0;
      for (int i = 0; i < num_summits; i += kLanes) {
        count += count_lanes(lanes_at_least(load_floats(spare_ + i), value));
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
    const Cut cut(range.floor), too_high(range.end);
    const bool has_end = range.end <= best_;
    int above = 0, within = 0, size = 0, next = sampled_for(0, range.spacing);
    for_each_tile(cut, [&](int first_id, const float* values) {
      TileBits admitted = admitted_by(cut, values, first_id);
      if (has_end) {
        const TileBits higher = admitted_by(too_high, values, first_id);
        above += count_bits(higher);
        admitted &= ~higher;
      }
      const int before = std::exchange(within, within + count_bits(admitted));
      for (; next < within && size < kListSize; next = sampled_for(++size, range.spacing)) {
        const int i = nth_bit(admitted, next - before);
        list_[size] = key_of(values[i], first_id + i);
      }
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
  // A thread has one row at a time. A block this large would take malloc's slow path at every call.
  static float* reserve(size_t count) {
    thread_local std::vector<float> floats;
    if (floats.size() < count) floats.resize(count);
    return floats.data();
  }

  FD_SHARED Floats peaks(int first_tile) const { return load_floats(peaks_ + first_tile); }

  // A summit is the highest of several peaks. With eight times k of them, few of the best k peaks
  // share one. They are dealt out in turn, since likely tokens crowd the low ids.
  int find_summits(int k) {
    const int count = ceil_div(lesser(8 * k, num_tiles_), kLanes) * kLanes;
    for (int i = 0; i < count; i += kLanes) {
      Floats highest = peaks(i);
      for (int tile = i + count; tile < num_tiles_; tile += count) {
        highest = max_lanes(peaks(tile), highest);
      }
      store_lanes(spare_ + i, highest);
    }
    return count;
  }

  // Calls body(its first id, its values) for each tile in which `cut` may admit a token.
  template <class Body>
  FD_SHARED void for_each_tile(const Cut& cut, Body body) {
    for (int first = 0; first < num_tiles_; first += kTileSize) {
      const float least = cut.least_for(tiles_.first_id(first));
      for (TileBits live = at_least(peaks_ + first, least); live; live &= live - 1) {
        const int tile = first + lowest_bit(live);
        body(tiles_.first_id(tile), tiles_.read(tile));
      }
    }
  }

  CpuTiles tiles_;
  float* const peaks_;  // padded with -inf to a multiple of 64
  float* const spare_;  // summits, and then from the first race on, each tile's bound on luck
  bool has_luck_ = false;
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
