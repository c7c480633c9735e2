// Tokens rank by value, and equal values by lower id. A key packs both, so that a higher rank is a
// larger integer and every cut is one comparison.
#pragma once

#include "core/dtype.h"

namespace fd {

using Key = uint64_t;

inline constexpr int kIdBits = 22;
inline constexpr int kMaxVocab = 1 << kIdBits;
inline constexpr Key kIdMask = kMaxVocab - 1;

// Kernels keep the peak of each tile of ids, and clocks are drawn by the tile.
inline constexpr int kTileSize = 64;

inline constexpr float kLargestFloat = 0x1.fffffep127f;
inline constexpr float kNan = __builtin_nanf("");

// An integer that rises with the value. -0 ties with 0, and NaN is above all numbers.
FD_SHARED uint32_t level_of(float value) {
  if (value != value) return 0xffffffff;
  const uint32_t bits = bit_cast<uint32_t>(value);
  return bits >> 31 ? 0x80000000u - (bits << 1 >> 1) : 0x80000000u + bits;
}

FD_SHARED float value_at(uint32_t level) {
  return bit_cast<float>(level >> 31 ? level - 0x80000000u : 0x80000000u | (0x80000000u - level));
}

FD_SHARED Key make_key(uint32_t level, int id) { return Key{level} << kIdBits | (kIdMask - id); }
FD_SHARED Key key_of(float value, int id) { return make_key(level_of(value), id); }

FD_SHARED uint32_t level_of_key(Key key) { return static_cast<uint32_t>(key >> kIdBits); }
FD_SHARED float value_of(Key key) { return value_at(level_of_key(key)); }
FD_SHARED int id_of(Key key) { return static_cast<int>(~key & kIdMask); }

// The lowest and highest keys that have this one's value.
FD_SHARED Key last_tie(Key key) { return key & ~kIdMask; }
FD_SHARED Key first_tie(Key key) { return key | kIdMask; }

// A floor admits the keys at or above it. This one admits every token but those at -inf.
inline constexpr uint32_t kLowestLevel = 0x00800001;
inline constexpr Key kLowestFloor = Key{kLowestLevel} << kIdBits;

// The best key of a row that has no token, and of one that has a NaN.
inline constexpr Key kNoKey = 0;
inline constexpr Key kNanKey = Key{0xffffffff} << kIdBits;

FD_SHARED bool is_token(Key best) { return best >= kLowestFloor && best < kNanKey; }

// A floor as a comparison of floats: ids up to `last_id` need `value`, and later ones the next up.
struct Cut {
  float value, next_value;
  int last_id;

  FD_SHARED explicit Cut(Key floor)
      : value(value_of(floor)),
        next_value(value_at(level_of_key(floor) + 1)),
        last_id(id_of(floor)) {}

  FD_SHARED float least_for(int id) const { return id <= last_id ? value : next_value; }
};

}  // namespace fd
