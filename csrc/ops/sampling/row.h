// A row of logits, and the phases that samplers are built from.
//
// CpuRow and GpuRow implement the phases. On a GPU all of a row's threads call each phase together
// and get the same answer. From one race to the next, floors only rise.
//
//   Key scan(input)             reads the row once, keeps tiles' peaks, and returns the best key
//   bool continue_alone()       false in the GPU blocks that only helped so far, which must return
//   int width()                 how many ids the row has
//   float value(id)             a token's value, after the mask, bias and penalties
//   int count(floor)            how many tokens a floor admits
//   Mass weigh(floor, weights)  their mass
//   Entrant race(floor, track)  the one with the highest score; a row has one track
//   Key floor_from_peaks(k)     a floor that admits at least k tokens, if the row has that many
//   Census collect(range)       counts the keys in and above a range, and lists those that fit
//   Key listed(rank)            the list's key of that rank, from 1
//   void rank_list(emit)        calls emit(rank from 0, key) once for each key of the list
//   void for_each(n, body)      calls body(i) once for each i below n
//   void look_up(from, i, to)   sets to[j] = from[j][i] for an array of per-row options
//   const T& keep(value)        the same value, moved out of a GPU's registers; one of each type
//   bool leads()                true in the one thread that should store a result
#pragma once

#include "core/views.h"
#include "ops/sampling/clocks.h"
#include "ops/sampling/weights.h"

namespace fd {

// The most tokens that an op returns in order. The list also has room for a floor's surplus.
inline constexpr int kMostRanked = 1024;
inline constexpr int kListSize = 2 * kMostRanked;

// The keys in [floor, end), of which the list takes one in `spacing`, a power of two.
struct KeyRange {
  Key floor, end;
  int spacing = 1;
};

// Of the keys as they are counted, the number of the one that takes this place in the list. Its
// offset varies, or a row that repeats would give a sample of one value.
FD_SHARED int sampled_for(int place, int spacing) {
  return place * spacing + (place * 0x9e3779b9u >> 16 & (spacing - 1));
}

inline constexpr Key kNothingListed = ~Key{0};  // as the floor of a list

struct Census {
  int above, within;
};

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
};

// The spacing at which the list has room for `count` keys.
FD_SHARED int spacing_for(int count) { return 1 << bit_width(greater(count - 1, 0) / kListSize); }

// Narrows a range, of which the list has an even sample, to the part that should hold the key of
// that rank.
template <class Row>
FD_TWIN KeyRange narrow(Row& row, KeyRange range, int count, int rank) {
  const int sampled = count / range.spacing, middle = rank / range.spacing;
  const int margin = 2 + (3 << bit_width(middle) / 2);  // about three standard deviations
  const int last = lesser(middle + margin, sampled);
  // Later phases are quicker if the list reaches the best key, which a small rank allows.
  const int first = rank > kMostRanked ? greater(middle - margin, 0) : 0;
  if (last < sampled) range.floor = row.listed(last);
  if (first > 0) range.end = row.listed(first);
  range.spacing = spacing_for((last - first) * range.spacing * 5 / 4);
  return range;
}

// Leaves the list holding the keys near the k-th, and returns that one. A row of fewer tokens gives
// the lowest floor. `best` is the row's best key.
//
// One round is enough, but for a large k or a mass of ties. Then a sample of the keys suggests a
// narrower range, and the next round's census says whether the k-th is in it.
template <class Row>
FD_TWIN Key kth_key(Row& row, int k, Key best) {
  KeyRange known{row.floor_from_peaks(k), best + 1}, tried = known;
  if (k > kListSize && known.floor == kLowestFloor) tried.spacing = spacing_for(row.width());
  while (true) {
    const auto [above, within] = row.collect(tried);
    const int rank = k - above;
    if (rank <= 0) {
      tried = known = {tried.end, known.end};
    } else if (rank > within) {
      if (tried.floor == known.floor) return kLowestFloor;
      tried = known = {known.floor, tried.floor};
    } else if (tried.spacing == 1 && within <= kListSize) {
      return row.listed(rank);
    } else if (within > tried.spacing * kListSize || within < tried.spacing * (kListSize / 8)) {
      tried.spacing = spacing_for(within);
    } else {
      known = tried;
      tried = narrow(row, known, within, rank);
    }
  }
}

// Calls emit(rank from 0, key) for the row's first k tokens, k <= kMostRanked, and returns how many
// there are.
template <class Row, class Emit>
FD_TWIN int emit_top(Row& row, int k, Key best, Emit emit) {
  const int count = row.collect({kth_key(row, k, best), best + 1}).within;
  row.rank_list(emit);
  return count;
}

}  // namespace fd
