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

// A block's arrays: in shared memory if they fit, and otherwise in global memory.
struct Workspace {
  PatchTable table;
  uint32_t* peaks;  // as levels, which have an atomic maximum
  float* luck;      // each tile's bound
  int* agenda;      // the tiles that a phase has to read

  // In whole kilobytes, so that a history which grows by a token seldom changes the launch.
  FD_SHARED static int64_t bytes(const RowsShape& shape) {
    const int64_t per_tile = shape.edited_ids > 0 ? 24 : 12;
    return (shape.max_tiles() * per_tile + shape.max_patches() * sizeof(Patch) + 1023) & ~1023ull;
  }

  __device__ __forceinline__ Workspace(const RowsShape& shape, char* spill) {
    const int tiles = shape.max_tiles(), marked_tiles = shape.edited_ids > 0 ? tiles : 0;
    char* const memory = spill ? spill + blockIdx.x * bytes(shape) : dynamic_shared();
    table.marks = reinterpret_cast<uint64_t*>(memory);
    table.starts = reinterpret_cast<int*>(table.marks + marked_tiles);
    agenda = table.starts + marked_tiles;
    peaks = reinterpret_cast<uint32_t*>(agenda + tiles);
    luck = reinterpret_cast<float*>(peaks + tiles);
    table.patches = reinterpret_cast<Patch*>(luck + tiles);
  }
};

struct Chunk {
  int first_id;
  float values[kChunkSize];

  // An index known only at run time would move the array from registers to local memory.
  __device__ __forceinline__ Key key(int index) const {
    float value = values[0];
#pragma unroll
    for (int i = 1; i < kChunkSize; ++i) value = index == i ? values[i] : value;
    return key_of(value, first_id + index);
  }

  // A bit for each id that `cut` admits.
  __device__ __forceinline__ uint32_t admitted_by(const Cut& cut) const {
    uint32_t admitted = 0;
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) {
      admitted |= uint32_t{values[i] >= cut.least_for(first_id + i)} << i;
    }
    return admitted;
  }
};

// A chunk as it was loaded. Loading is apart from decoding, so that several loads can be in flight.
template <class T>
struct StoredChunk {
  static constexpr int kPerWord = 4 / sizeof(T), kWords = kChunkSize / kPerWord;
  static constexpr uint32_t kLowest = std::is_same_v<T, float>      ? 0xff800000
                                      : std::is_same_v<T, BFloat16> ? 0xff80ff80
                                                                    : 0xfc00fc00;  // -inf

  uint32_t words[kWords];

  // The chunk must be whole and aligned.
  __device__ __forceinline__ static StoredChunk at(const AnyVector& values, int column) {
    return at(values.as<T>().data + column);
  }

  __device__ __forceinline__ static StoredChunk at(const T* first) {
    const auto* source = reinterpret_cast<const uint4*>(first);
    StoredChunk chunk;
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 loaded = load(source + i / 4);
      chunk.words[i] = loaded.x, chunk.words[i + 1] = loaded.y;
      chunk.words[i + 2] = loaded.z, chunk.words[i + 3] = loaded.w;
    }
    return chunk;
  }

  // Any chunk, an element at a time, with -inf outside the row.
  __device__ __forceinline__ static StoredChunk gather(const AnyVector& values, int column) {
    using Bits = std::conditional_t<kPerWord == 1, uint32_t, uint16_t>;
    StoredChunk chunk{};
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) {
      const Bits bits =
          within(column + i, values.size) ? values.as<Bits>()[column + i] : Bits(kLowest);
      chunk.words[i / kPerWord] |= uint32_t{bits} << i % kPerWord * 16;
    }
    return chunk;
  }

  __device__ __forceinline__ void hide(uint32_t hidden) {
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) {
      const uint32_t place = kPerWord == 1 ? ~0u : 0xffffu << i % 2 * 16;
      uint32_t& word = words[i / kPerWord];
      if (hidden >> i & 1) word = (word & ~place) | (kLowest & place);
    }
  }

  __device__ __forceinline__ float value(int i) const { return decode(words[i / kPerWord], i); }

  // The greatest value, or NaN.
  __device__ __forceinline__ float peak() const {
    if constexpr (kPerWord == 1) {
      float peak = value(0);
#pragma unroll
      for (int i = 1; i < kChunkSize; ++i) peak = max_or_nan(peak, value(i));
      return peak;
    } else {
      const uint32_t pair = max_or_nan_pairs<T>(max_or_nan_pairs<T>(words[0], words[1]),
                                                max_or_nan_pairs<T>(words[2], words[3]));
      return max_or_nan(decode(pair, 0), decode(pair, 1));
    }
  }

 private:
  __device__ __forceinline__ static float decode(uint32_t word, int i) {
    if constexpr (kPerWord == 1) {
      return bit_cast<float>(word);
    } else {
      return to_float(T{static_cast<uint16_t>(word >> i % 2 * 16)});
    }
  }
};

// The row that a block is working on. It lives in shared memory: in registers it would take half of
// them, and passes could not be functions of their own.
struct GpuTiles {
  RowInput input;
  Workspace space;
  int origin, num_tiles, width;
  bool is_patched;
  bool is_aligned;  // chunks start at multiples of 16 bytes
  bool is_dense;    // and all are whole
  bool may_peel;

  __device__ __forceinline__ GpuTiles(const RowInput& input, const Workspace& space, bool may_peel)
      : input(input),
        space(space),
        origin(input.first_tile() * kTileSize),
        num_tiles(input.num_tiles()),
        width(static_cast<int>(input.values.size)),
        is_patched(input.edits.num_ids() > 0),
        may_peel(may_peel) {
    const int lead = (input.first_id - origin) * size_of(input.values.dtype);
    is_aligned = input.values.stride == 1 &&
                 (reinterpret_cast<uintptr_t>(input.values.data) - lead) % 16 == 0;
    is_dense = is_aligned && width > 0 && (input.first_id | width) % kChunkSize == 0;
  }

  // The range of the tiles that lie wholly inside the row.
  __device__ __forceinline__ int first_whole() const { return input.first_id != origin; }
  __device__ __forceinline__ int end_whole() const {
    return unsigned(input.end_id() - origin) / kTileSize;
  }

  __device__ __forceinline__ bool has_mask() const { return input.edits.bitmask.size > 0; }
  __device__ __forceinline__ bool hides_ids() const { return is_patched || has_mask(); }

  __device__ __forceinline__ int first_id(int tile) const { return origin + tile * kTileSize; }
  __device__ __forceinline__ float peak(int tile) const { return value_at(space.peaks[tile]); }

  __device__ __forceinline__ bool may_admit(const Cut& cut, int tile) const {
    return peak(tile) >= cut.least_for(first_id(tile));
  }

  // The first id of this lane's chunk of the tile.
  __device__ __forceinline__ int chunk_id(int tile) const {
    return first_id(tile) + team_lane() * kChunkSize;
  }

  // A bit for each id of the chunk from `id` on whose stored value does not stand, for one reason
  // or the other. `masked` needs a mask.
  __device__ __forceinline__ uint32_t masked(unsigned id) const {
    return ~input.edits.bitmask[id / 32] >> id % 32;
  }

  __device__ __forceinline__ uint32_t patched(unsigned id) const {
    const auto* marks = reinterpret_cast<const uint8_t*>(space.table.marks);
    return is_patched ? marks[(id - origin) / kChunkSize] : 0;
  }

  template <class Body>
  __device__ __forceinline__ void on_dtype(Body body) const {
    if (input.values.dtype == DType::kBFloat16) return body(BFloat16{});
    input.values.dtype == DType::kFloat16 ? body(Float16{}) : body(float{});
  }
};

__device__ __forceinline__ const GpuTiles& the_row() { return shared<GpuTiles>(); }

// This lane's chunk of a tile. Ids that are masked or outside the row are -inf.
__device__ __noinline__ inline Chunk read_chunk(int tile) {
  const GpuTiles& row = the_row();
  Chunk chunk{row.chunk_id(tile)};
  const int column = chunk.first_id - row.input.first_id;
  const uint32_t masked = row.has_mask() && column < row.width ? row.masked(chunk.first_id) : 0;
  const bool is_whole = row.is_aligned && column >= 0 && column + kChunkSize <= row.width;
  row.on_dtype([&]<class T>(T) {
    const AnyVector& values = row.input.values;
    const auto stored =
        is_whole ? StoredChunk<T>::at(values, column) : StoredChunk<T>::gather(values, column);
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) chunk.values[i] = stored.value(i);
  });
  if (!row.hides_ids()) return chunk;

  const uint32_t patched = row.patched(chunk.first_id);
  const Patch* patch = row.space.table.patches;
  if (patched != 0) patch += row.space.table.slot(chunk.first_id - row.origin);
#pragma unroll
  for (int i = 0; i < kChunkSize; ++i) {
    if (masked >> i & 1) chunk.values[i] = -kInfinity;
    if (patched >> i & 1) chunk.values[i] = patch++->value;
  }
  return chunk;
}

__device__ __noinline__ inline float read_value(int id) {
  const GpuTiles& row = the_row();
  const PatchTable& table = row.space.table;
  if (row.patched(id) >> id % kChunkSize & 1)
    return table.patches[table.slot(id - row.origin)].value;
  if (!row.input.holds(id) || !is_allowed(row.input.edits.bitmask, id)) return -kInfinity;
  return row.input.values.real(id - row.input.first_id);
}

}  // namespace fd
