// Reads a row by the tile on the CPU, with its mask, bias and penalties applied.
#pragma once

#include <algorithm>
#include <memory>
#include <span>

#include "cpu/simd_math.h"
#include "ops/sampling/patches.h"

namespace fd {
namespace {

inline constexpr int kVectorsPerTile = kTileSize / kLanes;

// One bit for each id of a tile.
using TileBits = uint64_t;
inline constexpr TileBits kWholeTile = ~TileBits{0};

template <class Body>
FD_SHARED void for_each_bit(uint64_t bits, Body body) {
  for (; bits != 0; bits &= bits - 1) body(lowest_bit(bits));
}

// The position of the set bit that has `n` below it.
FD_SHARED int nth_bit(uint64_t bits, int n) {
#if FD_AVX512 || FD_AVX2
  return lowest_bit(_pdep_u64(uint64_t{1} << n, bits));
#else
  for (; n > 0; --n) bits &= bits - 1;
  return lowest_bit(bits);
#endif
}

// Of 64 values, those that reach `least`.
FD_SHARED TileBits at_least(const float* values, float least) {
  TileBits bits = 0;
  FD_UNROLL
  for (int i = 0; i < kTileSize; i += kLanes) {
    bits |= TileBits{lanes_at_least(load_floats(values + i), splat(least))} << i;
  }
  return bits;
}

FD_SHARED TileBits admitted_by(const Cut& cut, const float* values, int first_id) {
  const int ties = cut.last_id + 1 - first_id;
  const TileBits bits = at_least(values, ties >= kTileSize ? cut.value : cut.next_value);
  if (ties <= 0 || ties >= kTileSize) return bits;
  return bits | (at_least(values, cut.value) & ((TileBits{1} << ties) - 1));
}

template <class T>
std::unique_ptr<T[]> uninitialised(int64_t count) {
  return std::unique_ptr<T[]>(count > 0 ? new T[count] : nullptr);
}

class CpuTiles {
 public:
  explicit CpuTiles(const RowsShape& shape)
      : max_tiles_(shape.max_tiles()),
        marks_(uninitialised<TileBits>(shape.edited_ids > 0 ? shape.max_tiles() : 0)),
        starts_(uninitialised<int>(shape.edited_ids > 0 ? shape.max_tiles() : 0)),
        patches_(uninitialised<Patch>(shape.max_patches())),
        table_{marks_.get(), starts_.get(), patches_.get()} {}

  void open(const RowInput& input) {
    input_ = input;
    if (input.values.stride != 1) pack();
    origin_ = input.first_tile() * kTileSize;
    num_patches_ = 0;
    if (input.edits.num_ids() > 0 && input.values.size > 0) build_patches();
    if (hides_ids()) find_shown();
  }

  const RowInput& input() const { return input_; }
  int first_id(int tile) const { return origin_ + tile * kTileSize; }
  bool hides_ids() const { return num_patches_ > 0 || input_.edits.bitmask.size > 0; }

  // Whether tiles [begin, end) lie whole within the row.
  bool are_dense(int begin, int end) const {
    return first_id(begin) >= input_.first_id && first_id(end) <= input_.end_id();
  }

  template <class T>
  const T* address(int tile) const {
    return reinterpret_cast<const T*>(input_.values.data) + (first_id(tile) - input_.first_id);
  }

  // If hides_ids(), those whose stored value stands: allowed, and not patched.
  const TileBits* shown(int tile) const { return shown_.get() + tile; }

  // The tile's 64 values, until the next call. Ids that are masked or outside the row are -inf.
  FD_SHARED const float* read(int tile) {
    if (input_.values.dtype == DType::kFloat32 && !hides_ids() && are_dense(tile, tile + 1)) {
      return address<float>(tile);
    }
    fill_buffer(tile);
    return buffer_;
  }

  // The same tile of the row that follows in memory. A prefetch never faults.
  FD_SHARED void prefetch_next_row(int first_id) const {
    const int64_t size = size_of(input_.values.dtype);
    const uintptr_t tile = reinterpret_cast<uintptr_t>(input_.values.data) +
                           (input_.values.size + first_id - input_.first_id) * size;
    for (int64_t at = 0; at < kTileSize * size; at += 64) prefetch(tile + at);
  }

  // Gives the patches their values, and calls visit(tile, value) for each. It follows the scan,
  // which leaves the row in the cache.
  template <class Visit>
  FD_SHARED void evaluate_patches(Visit visit) {
    if (num_patches_ == 0) return;
    const Edits edits = input_.edits;
    const std::span<Patch> patches(table_.patches, num_patches_);
    with_float_type(input_.values.dtype, [&, first_id = input_.first_id]<class T>(T) {
      const Vector<T> values = input_.values.as<T>();
      for (Patch& patch : patches) {
        // An index, since a branch on the mask would often be mispredicted.
        const float choices[] = {-kInfinity, to_float(values[patch.id() - first_id])};
        patch.value = choices[is_allowed(edits.bitmask, patch.id())];
      }
    });
    for_each_id(edits.bias_ids, [&](int64_t i, unsigned place) {
      float& value = patches[table_.slot(place)].value;
      value = add_bias(value, edits.bias_values.number(i));
    });
    for (Patch& patch : patches) patch.penalise(edits);
    const unsigned origin = origin_;
    for (const Patch& patch : patches) visit((patch.id() - origin) / kTileSize, patch.value);
  }

 private:
  // A strided row is copied once, since every pass over it would cost as much as the copy.
  void pack() {
    AnyVector& values = input_.values;
    if (!packed_) packed_ = uninitialised<char>(int64_t{max_tiles_} * kTileSize * sizeof(float));
    with_float_type(values.dtype, [&]<class T>(T) {
      const Vector<T> from = values.as<T>();
      T* const to = reinterpret_cast<T*>(packed_.get());
      for (int64_t i = 0; i < from.size; ++i) to[i] = from[i];
    });
    values.data = packed_.get();
    values.stride = 1;
  }

  void find_shown() {
    const int num_tiles = input_.num_tiles();
    if (!shown_) shown_ = uninitialised<TileBits>(max_tiles_);
    TileBits* const shown = shown_.get();
    std::fill_n(shown, num_tiles, kWholeTile);
    const Vector<const int32_t> mask = input_.edits.bitmask;
    const int first_word = origin_ / 32;
    const int64_t num_words = lesser<int64_t>(2 * num_tiles, mask.size - first_word);
    for (int64_t i = 0; i < num_words; ++i) {
      store_lanes(reinterpret_cast<char*>(shown) + 4 * i, mask[first_word + i]);
    }
    if (num_patches_ == 0) return;
    const TileBits* const marks = table_.marks;
    for (int tile = 0; tile < num_tiles; ++tile) shown[tile] &= ~marks[tile];
  }

  void fill_buffer(int tile) {
    const TileBits shown = hides_ids() ? shown_[tile] : kWholeTile;
    with_float_type(input_.values.dtype, [&]<class T>(T) {
      if (are_dense(tile, tile + 1)) {
        for (int i = 0; i < kTileSize; i += kLanes) {
          const Floats values = load_floats(address<T>(tile) + i);
          store_lanes(buffer_ + i, choose(shown >> i, values, splat(-kInfinity)));
        }
        return;
      }
      for (int i = 0, id = first_id(tile); i < kTileSize; ++i, ++id) {
        const bool is_shown = input_.holds(id) && (shown >> i & 1);
        buffer_[i] = is_shown ? to_float(input_.values.as<T>()[id - input_.first_id]) : -kInfinity;
      }
    });
    if (num_patches_ == 0) return;
    const Patch* patch = table_.patches + table_.starts[tile];
    for_each_bit(table_.marks[tile], [&](int i) { buffer_[i] = patch++->value; });
  }

  // Calls body(index in the list, place) for each id that the row holds.
  template <class Body>
  FD_SHARED void for_each_id(const AnyVector& ids, Body body) const {
    const auto walk = [&, first = input_.first_id, end = input_.end_id(),
                       origin = origin_](auto list) {
      for (int64_t i = 0; i < list.size; ++i) {
        if (const int64_t id = list[i]; id >= first && id < end) body(i, unsigned(id - origin));
      }
    };
    ids.dtype == DType::kInt64 ? walk(ids.as<int64_t>()) : walk(ids.as<int32_t>());
  }

  void build_patches() {
    const Edits& edits = input_.edits;
    const PatchTable table = table_;
    const int num_tiles = input_.num_tiles();
    std::fill_n(table.marks, num_tiles, 0);
    for (const AnyVector& ids :
         {edits.bias_ids, edits.prompt_ids, edits.output_ids, edits.draft_ids}) {
      for_each_id(ids, [&](int64_t, unsigned place) {
        table.marks[place / kTileSize] |= uint64_t{1} << place % kTileSize;
      });
    }
    int count = 0;
    for (int tile = 0; tile < num_tiles; ++tile) {
      table.starts[tile] = count;
      count += count_bits(table.marks[tile]);
    }
    num_patches_ = count;
    memset(table.patches, 0, count * sizeof(Patch));

    // Biases go first, since the other lists overwrite their word with one that says `seen`.
    const auto note = [&, origin = origin_](const AnyVector& ids, uint32_t seen, auto is_counted) {
      for_each_id(ids, [&](int64_t, unsigned place) {
        Patch& patch = table.patches[table.slot(place)];
        patch.id_and_seen = (origin + place) | seen;
        if (is_counted) ++patch.count;
      });
    };
    note(edits.bias_ids, 0, std::false_type{});
    note(edits.prompt_ids, Patch::kSeen, std::false_type{});
    note(edits.output_ids, Patch::kSeen, std::true_type{});
    note(edits.draft_ids, Patch::kSeen, std::true_type{});
  }

  const int max_tiles_;
  std::unique_ptr<TileBits[]> shown_;
  std::unique_ptr<char[]> packed_;
  const std::unique_ptr<TileBits[]> marks_;
  const std::unique_ptr<int[]> starts_;
  const std::unique_ptr<Patch[]> patches_;
  const PatchTable table_;
  RowInput input_;
  int origin_ = 0, num_patches_ = 0;
  alignas(64) float buffer_[kTileSize];
};

}  // namespace
}  // namespace fd
