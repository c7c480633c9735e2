// The one pass over a whole row on the CPU, which finds each tile's peak.
#pragma once

#include "ops/sampling/cpu_tiles.h"

namespace fd {
namespace {

// The vector at id `i` of a tile, with -inf for hidden ids. Its bits are read in the width that
// loads directly: into a mask register on AVX-512, and elsewhere as one broadcast for 32 ids.
FD_SHARED Floats hide(Floats values, const TileBits* shown, int i) {
  using Word = std::conditional_t<kLanes == 16, uint16_t, uint32_t>;
  constexpr int kBits = 8 * sizeof(Word);
  const auto* word = reinterpret_cast<const char*>(shown) + i / kBits * sizeof(Word);
  return choose(load_lanes<Word>(word), values, splat(-kInfinity), i % kBits);
}

// A vector whose greatest lane is the tile's peak. Lanes that met a NaN are noted in `nans`.
template <bool kHidesIds, class T>
FD_SHARED Floats fold_tile(const T* tile, const TileBits* shown, NanWatch& nans) {
  Floats highest;
  FD_UNROLL
  for (int i = 0; i < kTileSize; i += 2 * kLanes) {
    Floats a = load_floats(tile + i), b = load_floats(tile + i + kLanes);
    if constexpr (kHidesIds) {
      a = hide(a, shown, i);
      b = hide(b, shown, i + kLanes);
    }
    nans.watch(a, b);
    highest = i == 0 ? max_lanes(a, b) : max_lanes(highest, max_lanes(a, b));
  }
  return highest;
}

// The peaks of kCount tiles, each in kLanes / kCount lanes. Merging neighbours costs three
// instructions a tile, where reducing each tile by itself would cost eight.
template <int kCount, class Fold>
FD_SHARED Floats merge_tiles(int first, Fold fold) {
  if constexpr (kCount == 1) {
    return fold(first);
  } else {
    const Floats a = merge_tiles<kCount / 2>(first, fold);
    const Floats b = merge_tiles<kCount / 2>(first + kCount / 2, fold);
    const Ints even = 2 * lane_index();
    return max_lanes(__builtin_shuffle(a, b, even), __builtin_shuffle(a, b, even + 1));
  }
}

// The peaks of the unedited ids in tiles [begin, end).
template <bool kHidesIds, class T>
NanWatch find_dense_peaks(const CpuTiles& tiles, int begin, int end, float* peaks) {
  NanWatch nans;
  for (int first = begin; first < end; first += kLanes) {
    const T* values = tiles.address<T>(first);
    const TileBits* shown = kHidesIds ? tiles.shown(first) : nullptr;
    store_lanes(peaks + first, merge_tiles<kLanes>(0, [&](int i) __attribute__((always_inline)) {
                  return fold_tile<kHidesIds>(values + i * kTileSize,
                                              kHidesIds ? shown + i : nullptr, nans);
                }));
  }
  return nans;
}

// Fills `peaks`, to a multiple of 64. Returns false if the row has a NaN.
inline bool find_peaks(CpuTiles& tiles, float* peaks) {
  const int num_tiles = tiles.input().num_tiles();
  // Whole vectors of whole tiles.
  const int begin = lesser(tiles.are_dense(0, 1) ? 0 : 1, num_tiles);
  const int end =
      begin + (greater(num_tiles - !tiles.are_dense(begin, num_tiles) - begin, 0) & -kLanes);
  std::fill(peaks, peaks + begin, -kInfinity);
  std::fill(peaks + end, peaks + ceil_div(num_tiles, kTileSize) * kTileSize, -kInfinity);
  NanWatch nans = with_float_type(tiles.input().values.dtype, [&]<class T>(T) {
    return tiles.hides_ids() ? find_dense_peaks<true, T>(tiles, begin, end, peaks)
                             : find_dense_peaks<false, T>(tiles, begin, end, peaks);
  });

  bool patched_to_nan = false;
  tiles.evaluate_patches([&](unsigned tile, float value) {
    if (value <= peaks[tile]) return;
    peaks[tile] = value;
    patched_to_nan |= value != value;
  });

  // What is left: the row's ends.
  for (const auto& [first, last] : {std::pair(0, begin), std::pair(end, num_tiles)}) {
    for (int tile = first; tile < last; ++tile) {
      peaks[tile] = max_of(fold_tile<false>(tiles.read(tile), nullptr, nans));
    }
  }
  return !nans.any() && !patched_to_nan;
}

}  // namespace
}  // namespace fd
