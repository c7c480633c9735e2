// Bias and penalties touch few ids, so their new values go in a small table, and the scan leaves
// those ids out. A bitmap marks them, and an id's place in the table is its rank in the bitmap.
#pragma once

#include "ops/sampling/row.h"

namespace fd {

// A ban is final: nothing brings a token back from -inf, and it holds against +inf and NaN too.
FD_SHARED float add_bias(float value, float bias) {
  return value == -kInfinity || bias == -kInfinity ? -kInfinity : value + bias;
}

struct Patch {
  static constexpr uint32_t kSeen = kMaxVocab;

  uint32_t id_and_seen;  // seen means in the prompt or the output
  uint32_t count;        // in the output
  float value;

  FD_SHARED int id() const { return id_and_seen & kIdMask; }

  FD_SHARED void penalise(const Edits& edits) {
    // Both are computed, because a branch on the sign would often be mispredicted.
    const float divided = value / edits.repetition, multiplied = value * edits.repetition;
    const float repeated = value > 0 ? divided : multiplied;
    value = id_and_seen & kSeen ? repeated : value;
    const float loss = static_cast<float>(count) * edits.frequency + edits.presence;
    value = count > 0 ? add_bias(value, -loss) : value;
  }
};

struct PatchTable {
  uint64_t* marks;  // a word for each tile
  int* starts;      // each tile's first patch
  Patch* patches;

  // `place` counts ids from the start of the row's first tile.
  FD_SHARED int slot(unsigned place) const {
    const uint64_t earlier = (uint64_t{1} << place % kTileSize) - 1;
    return starts[place / kTileSize] + count_bits(marks[place / kTileSize] & earlier);
  }
};

FD_SHARED bool is_allowed(const Vector<const int32_t>& bitmask, unsigned id) {
  return bitmask.size == 0 || (bitmask[id / 32] >> id % 32 & 1);
}

}  // namespace fd
