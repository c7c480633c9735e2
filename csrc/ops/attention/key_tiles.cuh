// Brings queries, keys and values to shared memory for the tensor cores, in tiles of 32 rows.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/tensor_cores.cuh"
#include "ops/attention/shares.cuh"

namespace fd {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kTileKeys = 32, kLanesPerRow = kThreads / kTileKeys;

struct TiledAttention : SplitAttention {
  int block_heads, block_tokens;  // a block's rows are each of its tokens with each of its heads
  unsigned groups;                // of `block_heads` query heads, for each head of keys
  int seen_keys;                  // the window
  bool is_whole;                  // whether every input has whole chunks
};

// The tiles of a block, share after share. A tile is known by the position of its first key.
struct TileWalk {
  static constexpr int kEnd = INT32_MAX;

  int first;       // the first key that the block's first token sees
  int length;      // one past the last key that its last token sees
  int share_step;  // other blocks take the shares between

  __device__ __forceinline__ static int share_of(int tile) {
    return static_cast<unsigned>(tile) / kSegment % kShares;
  }

  // The first tile in the window, of this share or of a later one.
  __device__ __forceinline__ int start_of(int share) const {
    constexpr int kRound = kShares * kSegment;
#pragma unroll 1
    for (; share < kShares && share * kSegment < length; ++share) {
      const int rounds = greater(first - (share + 1) * kSegment + kRound, 0) / kRound;
      const int tile = greater(share * kSegment + rounds * kRound, first / kTileKeys * kTileKeys);
      if (tile < length) return tile;
      // The merge reads every share, so one outside the window takes a tile that no row sees.
      if (share_step > 1) return share * kSegment;
    }
    return kEnd;
  }

  __device__ __forceinline__ int after(int tile) const {
    if (tile == kEnd) return kEnd;
    int next = tile + kTileKeys;
    if (next % kSegment == 0) next += (kShares - 1) * kSegment;
    return next < length && next > first ? next : start_of(share_of(tile) + share_step);
  }
};

template <class T, int kHeadSize>
struct alignas(16) Tile {
  // An odd number of chunks puts the same chunk of any eight neighbouring rows in different banks.
  T rows[kTileKeys][kHeadSize + kChunk];

  // The row that this thread fills. Eight lanes write half of the banks in each of two rows, which
  // must be four apart to be different halves.
  __device__ __forceinline__ static int own_row() {
    const int team = threadIdx.x / kLanesPerRow;
    return team / 8 * 8 + team % 8 / 2 + team % 2 * 4;
  }

  __device__ __forceinline__ static int own_col() { return threadIdx.x % kLanesPerRow * kChunk; }

  // Starts to fill this thread's part of its row: from `row` if `is_read`, and else with zeros.
  __device__ __forceinline__ void fill(const Vector<T>& row, bool is_read, bool is_whole) {
    T* const to = rows[own_row()];
    if (is_whole) {
#pragma unroll
      for (int col = 0; col < kHeadSize; col += kLanesPerRow * kChunk) {
        copy_async(to + own_col() + col, row.data + own_col() + col, is_read);
      }
    } else {
#pragma unroll 1
      for (int col = threadIdx.x % kLanesPerRow; col < kHeadSize; col += kLanesPerRow) {
        to[col] = is_read ? row[col] : T{};
      }
    }
  }

  // The 16 x 16 elements from [row, col] on, in the order of a left operand.
  template <bool kTransposed>
  __device__ __forceinline__ Fragment square(int row, int col) const {
    return load_matrices<kTransposed>(&rows[row + lane_idx() % 16][col + lane_idx() / 16 * 8]);
  }

  // Whether this thread's part holds an infinity or a NaN.
  __device__ __forceinline__ bool has_non_finite() const {
    float zero = 0;
#pragma unroll 1
    for (int col = own_col(); col < kHeadSize; col += kLanesPerRow * kChunk) {
      struct alignas(16) Chunk {
        T values[kChunk];
      } const chunk = *reinterpret_cast<const Chunk*>(&rows[own_row()][col]);
#pragma unroll
      for (const T value : chunk.values) zero = fmaf(to_float(value), 0, zero);
    }
    return zero != 0;
  }

  __device__ __forceinline__ void clear_non_finite() {
#pragma unroll 1
    for (int col = threadIdx.x % kLanesPerRow; col < kHeadSize; col += kLanesPerRow) {
      T& value = rows[own_row()][col];
      if (to_float(value) * 0 != 0) value = {};
    }
  }
};

// A head's row in q, k or v, or in a page of a cache.
template <class T, int kRank>
__device__ __forceinline__ Vector<T> head_row(const AnyArray<kRank>& array, int64_t first, int head,
                                              int64_t row = 0) {
  const int64_t offset =
      first * array.strides[0] + head * array.strides[1] + row * array.strides[2];
  return {reinterpret_cast<T*>(array.data) + offset, array.sizes[kRank - 1],
          array.strides[kRank - 1]};
}

template <class T, int kHeadSize>
struct KeysAndValues {
  Tile<T, kHeadSize> keys, values;

  // Outside the walk they are zeros, since a NaN in the cache would survive a weight of 0.
  __device__ __forceinline__ void fill(const TiledAttention& params, const Span& span, int kv_head,
                                       int tile, const TileWalk& walk) {
    const int wanted = tile + keys.own_row();
    const int position = lesser(greater(wanted, walk.first), walk.length - 1);
    Vector<T> key, value;
    if (position < span.past) {
      const Place place = params.place_of(span, position);
      key = head_row<T>(params.key_cache, place.page, kv_head, place.row);
      value = head_row<T>(params.value_cache, place.page, kv_head, place.row);
    } else {
      // This call's own come from its arguments, so no block waits for the one that appends them.
      const int64_t token = span.begin + position - span.past;
      key = head_row<T>(params.k, token, kv_head);
      value = head_row<T>(params.v, token, kv_head);
    }
    keys.fill(key, wanted == position, params.is_whole);
    values.fill(value, wanted == position, params.is_whole);
  }
};

}  // namespace
}  // namespace fd
