// A row of logits, and the phases that samplers are built from.
//
// CpuRow and GpuRow implement the phases. On a GPU all of a row's threads call each phase together
// and get the same answer.
//
//   Key scan(input)             reads the row once, keeps tiles' peaks, and returns the best key
//   bool continue_alone()       false in the GPU blocks that only helped so far, which must return
//   int count(floor)            how many tokens a floor admits
//   Mass weigh(floor, weights)  their mass
//   Entrant race(floor, track)  the one among them with the highest score
//   Key floor_from_peaks(k)     a floor that admits at least k tokens, if the row has that many
//   int collect(floor, end)     counts the keys in [floor, end), and lists them if they fit
//   Key listed(rank)            the list's key of that rank, from 1
//   void rank_list(emit)        calls emit(rank from 0, key) once for each key of the list
//   void for_each(n, body)      calls body(i) once for each i below n
//   bool leads()                true in the one thread that should store a result
#pragma once

#include "core/views.h"
#include "ops/sampling/clocks.h"
#include "ops/sampling/weights.h"

namespace fd {

inline constexpr int kListSize = 1024;

// What steps 1 to 3 of sampling do to a row. Ids and the mask are global.
struct Edits {
  Vector<const int32_t> bitmask;
  AnyVector bias_ids, bias_values, prompt_ids, output_ids, draft_ids;
  float repetition = 1, frequency = 0, presence = 0;

  FD_SHARED int64_t num_ids() const {
    return bias_ids.size + prompt_ids.size + output_ids.size + draft_ids.size;
  }
};

struct RowInput {
  AnyVector values;
  int first_id = 0;  // not 0 for a shard of the vocabulary
  Edits edits;

  FD_SHARED int end_id() const { return first_id + static_cast<int>(values.size); }
  FD_SHARED bool holds(int64_t id) const { return id >= first_id && id < end_id(); }

  // Tiles start at multiples of 64 in the whole vocabulary. A row counts them from its first.
  FD_SHARED int first_tile() const { return first_id / kTileSize; }
  FD_SHARED int num_tiles() const { return ceil_div(end_id(), kTileSize) - first_tile(); }
};

// The size of a launch: what its workspace must hold for any one row.
struct RowsShape {
  int64_t rows;
  int64_t width;
  int64_t edited_ids = 0;

  FD_SHARED int max_tiles() const { return static_cast<int>(width / kTileSize + 2); }
  FD_SHARED int max_patches() const { return static_cast<int>(lesser(edited_ids, width)); }
};

struct Entrant {
  float score = -kInfinity;
  Key key = kNoKey;

  FD_SHARED bool operator<(const Entrant& other) const {
    return score < other.score || (score == other.score && key < other.key);
  }
};

template <class Weights>
struct Track {
  Weights weights;
  Clocks clocks;
  float least_log_weight = -kInfinity;  // min-p

  // Lets `key` take the lead, if it can. `luck_bound` is its tile's, and spares most tokens a
  // clock.
  FD_SHARED void enter(Key key, float luck_bound, Entrant& leader) const {
    const float log_weight = weights.log_weight(value_of(key));
    if (log_weight < least_log_weight || log_weight + luck_bound < leader.score) return;
    const Entrant entrant{log_weight + clocks.luck(id_of(key)), key};
    if (leader < entrant) leader = entrant;
  }
};

// Leaves the list holding the keys near the k-th, and returns that one. A row of fewer tokens gives
// the lowest floor. `best` is the row's best key.
template <class Row>
FD_TWIN Key kth_key(Row& row, int k, Key best) {
  Key floor = row.floor_from_peaks(k), end = best + 1;
  int above = 0, between;
  while ((between = row.collect(floor, end)) > kListSize) {
    // A large k, or a mass of ties: halve the range of keys until the list can hold it.
    while (between > kListSize) {
      const Key middle = floor + (end - floor) / 2;
      const int admitted = row.count(middle);
      if (admitted >= k) {
        between = admitted - above;
        floor = middle;
      } else {
        between -= admitted - above;
        above = admitted;
        end = middle;
      }
    }
  }
  return above + between < k ? kLowestFloor : row.listed(k - above);
}

// Calls emit(rank from 0, key) for the row's first k tokens, k <= kListSize, and returns how many
// there are.
template <class Row, class Emit>
FD_TWIN int emit_top(Row& row, int k, Key best, Emit emit) {
  const int count = row.collect(kth_key(row, k, best), best + 1);
  row.rank_list(emit);
  return count;
}

}  // namespace fd
