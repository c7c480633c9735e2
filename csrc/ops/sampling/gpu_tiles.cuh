// Reads a row by the tile on the GPU, with its mask, bias and penalties applied. A team of eight
// lanes takes a tile, so each lane has a chunk of eight ids: 16 bytes of a 16-bit dtype.
#pragma once

#include "cuda/reduce.cuh"
#include "ops/sampling/patches.h"

namespace fd {

inline constexpr int kChunkSize = 8;
inline constexpr int kTeamSize = kTileSize / kChunkSize;

__device__ __forceinline__ int team_idx() { return threadIdx.x / kTeamSize; }
__device__ __forceinline__ int num_teams() { return blockDim.x / kTeamSize; }
__device__ __forceinline__ int team_lane() { return threadIdx.x % kTeamSize; }

struct Chunk {
  int first_id;
  float values[kChunkSize];

  // An index known only at run time would move the array from registers to local memory.
  __device__ __forceinline__ float at(int index) const {
    float value = values[0];
#pragma unroll
    for (int i = 1; i < kChunkSize; ++i) value = index == i ? values[i] : value;
    return value;
  }
};

// A chunk as it was loaded. Loading is apart from decoding, so that several loads can be in flight.
template <class T>
struct StoredChunk {
  static constexpr int kWords = kChunkSize * sizeof(T) / 4;
  uint32_t words[kWords];
  uint32_t shown;  // a bit for each id that is in the row and allowed

  __device__ __forceinline__ float value(int i) const {
    if constexpr (sizeof(T) == 4) {
      return bit_cast<float>(words[i]);
    } else {
      return to_float(T{static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)});
    }
  }
};

class GpuTiles {
 public:
  __device__ __forceinline__ explicit GpuTiles(PatchTable table) : table_(table) {}

  __device__ __forceinline__ void open(const RowInput& input, int num_patches) {
    values_ = input.values;
    bitmask_ = input.edits.bitmask;
    first_id_ = input.first_id;
    origin_ = input.first_tile() * kTileSize;
    is_patched_ = num_patches > 0;
    const int64_t lead = int64_t{first_id_ - origin_} * size_of(values_.dtype);
    is_aligned_ =
        values_.stride == 1 && (reinterpret_cast<uintptr_t>(values_.data) - lead) % 16 == 0;
  }

  __device__ __forceinline__ int first_id(int tile) const { return origin_ + tile * kTileSize; }

  // This lane's chunk of a tile. Any tile will do, also one past the row.
  template <class T>
  __device__ __forceinline__ StoredChunk<T> fetch(int tile) const {
    const int id = first_id(tile) + team_lane() * kChunkSize;
    const int column = id - first_id_, width = static_cast<int>(values_.size);
    StoredChunk<T> chunk{};
    if (is_aligned_ && column >= 0 && column + kChunkSize <= width) {
      const auto* source = reinterpret_cast<const uint4*>(values_.as<T>().data + column);
#pragma unroll
      for (int i = 0; i < chunk.kWords; i += 4) {
        const uint4 loaded = load(source + i / 4);
        chunk.words[i] = loaded.x, chunk.words[i + 1] = loaded.y;
        chunk.words[i + 2] = loaded.z, chunk.words[i + 3] = loaded.w;
      }
      chunk.shown = 0xff;
    } else if (column < width) {
      using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
#pragma unroll
      for (int i = 0; i < kChunkSize; ++i) {
        if (column + i < 0 || column + i >= width) continue;
        const uint32_t bits = values_.as<Bits>()[column + i];
        chunk.words[i * sizeof(T) / 4] |= bits << i * sizeof(T) % 4 * 8;
        chunk.shown |= 1 << i;
      }
    }
    if (bitmask_.size > 0 && chunk.shown != 0) chunk.shown &= bitmask_[id / 32] >> id % 32;
    return chunk;
  }

  // The greatest of the chunk's unpatched values, or NaN.
  template <class T>
  __device__ __forceinline__ float peak(const StoredChunk<T>& chunk, int tile) const {
    const uint32_t shown = chunk.shown != 0 ? chunk.shown & ~patched(tile) : 0;
    float peak = -kInfinity;
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) {
      if (shown >> i & 1) peak = max_or_nan(peak, chunk.value(i));
    }
    return peak;
  }

  // Ids that are masked or outside the row are -inf.
  __device__ __forceinline__ Chunk read(int tile) const {
    Chunk chunk{first_id(tile) + team_lane() * kChunkSize};
    on_dtype([&]<class T>(T) {
      const StoredChunk<T> stored = fetch<T>(tile);
#pragma unroll
      for (int i = 0; i < kChunkSize; ++i) {
        chunk.values[i] = stored.shown >> i & 1 ? stored.value(i) : -kInfinity;
      }
    });
    if (const uint32_t marks = patched(tile); marks != 0) {
      const Patch* patch = table_.patches + table_.slot(chunk.first_id - origin_);
#pragma unroll
      for (int i = 0; i < kChunkSize; ++i) {
        if (marks >> i & 1) chunk.values[i] = patch++->value;
      }
    }
    return chunk;
  }

  __device__ __forceinline__ float read_one(int id) const {
    const int place = id - origin_;
    if (is_patched_ && (table_.marks[place / kTileSize] >> place % kTileSize & 1)) {
      return table_.patches[table_.slot(place)].value;
    }
    if (!within(id - first_id_, values_.size) || !is_allowed(bitmask_, id)) return -kInfinity;
    return values_.real(id - first_id_);
  }

  template <class Body>
  __device__ __forceinline__ void on_dtype(Body body) const {
    if (values_.dtype == DType::kBFloat16) return body(BFloat16{});
    values_.dtype == DType::kFloat16 ? body(Float16{}) : body(float{});
  }

 private:
  __device__ __forceinline__ uint32_t patched(int tile) const {
    return is_patched_ ? reinterpret_cast<const uint8_t*>(table_.marks + tile)[team_lane()] : 0;
  }

  const PatchTable table_;
  AnyVector values_;
  Vector<const int32_t> bitmask_;
  int first_id_ = 0, origin_ = 0;
  bool is_patched_ = false, is_aligned_ = false;
};

}  // namespace fd
