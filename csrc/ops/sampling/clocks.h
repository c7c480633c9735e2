// Each token's clock in the race. The formula is frozen: docs/sampling.md states it.
#pragma once

#include "ops/sampling/exact_math.h"
#include "ops/sampling/key.h"

namespace fd {

FD_SHARED uint32_t multiply_high(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

struct ScalarMultiply {
  FD_SHARED uint32_t operator()(uint32_t a, uint32_t b) const { return multiply_high(a, b); }
};

struct Clocks {
  uint64_t seed, position;
  uint32_t stream;

  template <class Word>
  struct Draw {
    Word first, second;
  };

  // The first two words of Philox4x32-10, for one index or for a vector of them.
  template <class Word, class MultiplyHigh = ScalarMultiply>
  FD_SHARED Draw<Word> philox(Word index, MultiplyHigh high = {}) const {
    constexpr uint32_t kFirstFactor = 0xd2511f53, kSecondFactor = 0xcd9e8d57;
    uint32_t key_low = static_cast<uint32_t>(seed), key_high = seed >> 32;
    Word a = index, b = Word{} + stream, c = Word{} + static_cast<uint32_t>(position),
         d = Word{} + static_cast<uint32_t>(position >> 32);
    FD_UNROLL
    for (int round = 0; round < 10; ++round) {
      const Word next_a = high(c, kSecondFactor) ^ b ^ key_low;
      const Word next_c = high(a, kFirstFactor) ^ d ^ key_high;
      b = c * kSecondFactor;
      d = a * kFirstFactor;
      a = next_a;
      c = next_c;
      key_low += 0x9e3779b9;
      key_high += 0xbb67ae85;
    }
    return {a, b};
  }

  // A tile's draw gives the least of its 64 clocks, and the id that holds it.
  FD_SHARED Draw<uint32_t> of_tile(uint32_t tile) const { return philox(tile); }

  template <class Word>
  FD_SHARED static Word holder(Word tile, Draw<Word> draw) {
    return tile * kTileSize + draw.second % kTileSize;
  }

  // -log2 of the clock: what the race adds to the token's log weight. Exponentials have no memory,
  // so any id but the holder adds a fresh one to the least.
  template <class Real, class Word, class MultiplyHigh = ScalarMultiply>
  FD_TWIN_CALLED Real luck(Word id, MultiplyHigh high = {}) const {
    const Draw<Word> tile = philox(id / kTileSize, high);
    const Real least = exponential<Real>(tile.first) * (1.0f / kTileSize);
    const Real own = exponential<Real>(philox(id + kMaxVocab, high).first);
    return -exact_log2(id == holder(id / kTileSize, tile) ? least : least + own);
  }

  // One of a few numbers in (0, 1] that are independent of every clock.
  FD_SHARED float uniform(uint32_t index) const {
    return static_cast<float>((philox(2 * kMaxVocab + index).first >> 8) + 1) * 0x1p-24f;
  }

  // More than the luck of any id in the tile whose draw starts with `word`, with room for rounding.
  // A clock is at least u / ln 2 / 64, and a float's bits, as a fixed-point number, are at most its
  // logarithm.
  template <class Real, class Word>
  FD_SHARED static Real luck_bound(Word word) {
    const Real scaled_u = to_real<Real>(IntOf<Real>(word >> 1)) + 0.25f;  // at most u * 2^31
    return (5.5f + 31 + 127) - to_real<Real>(bit_cast<IntOf<Real>>(scaled_u)) * 0x1p-23f;
  }

  // -log2(1 - u) for u = (word + 1/2) / 2^32, accurate at both ends.
  template <class Real, class Word>
  FD_SHARED static Real exponential(Word word) {
    const auto is_small = word < 1u << 30;
    const Real u = (to_real<Real>(is_small ? word : ~word) + 0.5f) * 0x1p-32f;
    return is_small ? log2_ratio(u / (2.0f - u)) : -exact_log2(u);
  }
};

}  // namespace fd
