// The one pass over a whole row on the GPU, which finds each tile's peak.
#pragma once

#include "ops/sampling/gpu_tiles.cuh"

namespace fd {

inline constexpr int kTeamsInWarp = kWarpSize / kTeamSize;

// Each lane brings its chunk's peak in each of kCount tiles, and leaves with one whole tile's: the
// first kTeamSize / kCount lanes with the first tile's, and so on. At each step a lane gives away
// half of its tiles, so eight take 7 shuffles where reducing each by itself would take 24.
template <int kCount, int kDistance = kTeamSize / 2>
__device__ __forceinline__ float merge_in_team(const float (&peaks)[kCount]) {
  if constexpr (kDistance == 0) {
    return peaks[0];
  } else {
    // A mask and not `?:`, which nvcc would turn into an index into local memory.
    const uint32_t swaps = lane_idx() & kDistance ? ~0u : 0;
    float merged[greater(kCount / 2, 1)];
#pragma unroll
    for (int i = 0; i < greater(kCount / 2, 1); ++i) {
      const auto a = bit_cast<uint32_t>(peaks[i]), b = bit_cast<uint32_t>(peaks[i + kCount / 2]);
      const uint32_t kept = (a & ~swaps) | (b & swaps), given = (b & ~swaps) | (a & swaps);
      const uint32_t taken = from_lane(lane_idx() ^ kDistance, given);
      merged[i] = max_or_nan(bit_cast<float>(kept), bit_cast<float>(taken));
    }
    return merge_in_team<greater(kCount / 2, 1), kDistance / 2>(merged);
  }
}

// The peaks of this lane's chunks in a run of tiles of a dense row, without the ids that are
// hidden. All the loads are in flight before the first is used.
template <class T, bool kHidesIds>
struct DenseRun {
  static constexpr int kChunks = (kHidesIds ? 64 : 128) / sizeof(StoredChunk<T>);
  static constexpr bool kTakesOnlyWholeTiles = false;

  __device__ __forceinline__ static void find(const GpuTiles& row, int tile,
                                              float (&peaks)[kChunks]) {
    StoredChunk<T> chunks[kChunks];
    int ids[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      // A chunk outside the row repeats the nearest one inside, which changes no tile's peak.
      const int column = row.chunk_id(tile + i * kTeamsInWarp) - row.input.first_id;
      const int nearest = greater(lesser(column, row.width - kChunkSize), 0);
      chunks[i] = StoredChunk<T>::at(row.input.values, nearest);
      ids[i] = nearest + row.input.first_id;
    }
    uint32_t masked[kChunks] = {};
    if (kHidesIds && row.has_mask()) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) masked[i] = row.masked(ids[i]);
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (kHidesIds) chunks[i].hide(masked[i] | row.patched(ids[i]));
      peaks[i] = chunks[i].peak();
    }
  }
};

// A row this wide has a run of whole tiles, wherever it starts.
inline constexpr int kLeastPeeledWidth = (8 * kTeamsInWarp + 1) * kTileSize;

// The same for a contiguous row that starts off a 16-byte boundary, or ends inside a chunk. A whole
// tile then holds seven aligned chunks, and the eight ids at its ends are peeled off, one a lane.
template <class T, bool kHidesIds>
struct PeeledRun {
  static constexpr int kChunks = DenseRun<T, kHidesIds>::kChunks;
  static constexpr bool kTakesOnlyWholeTiles = true;

  __device__ __forceinline__ static void find(const GpuTiles& row, int tile,
                                              float (&peaks)[kChunks]) {
    const T* const first =
        row.input.values.as<T>().data + (row.first_id(tile) - row.input.first_id);
    const int lead = -reinterpret_cast<uintptr_t>(first) % 16 / sizeof(T);
    // Places in a tile. The eighth lane repeats the seventh's chunk.
    const int inner = lead + lesser(team_lane(), kTeamSize - 2) * kChunkSize;
    const int peeled = team_lane() + (team_lane() < lead ? 0 : kTileSize - kChunkSize);

    constexpr int kStep = kTeamsInWarp * kTileSize;
    StoredChunk<T> chunks[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) chunks[i] = StoredChunk<T>::at(first + inner + i * kStep);
    // Bits 0 to 7 are for a chunk's ids, and bit 8 for the peeled one.
    uint32_t hidden[kChunks] = {};
    const auto hide = [&](int i, uint64_t of_tile) {
      hidden[i] |= (of_tile >> inner & 0xff) | (of_tile >> peeled & 1) << kChunkSize;
    };
    if (kHidesIds && row.has_mask()) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const int id = row.first_id(tile + i * kTeamsInWarp);
        hide(i, row.masked(id) | uint64_t{row.masked(id + 32)} << 32);
      }
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (kHidesIds && row.is_patched) hide(i, row.space.table.marks[tile + i * kTeamsInWarp]);
      if (kHidesIds) chunks[i].hide(hidden[i]);
      peaks[i] = chunks[i].peak();
    }
    // The chunks have brought the ends into the cache. Loaded beside them, they would cause spills.
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const float end = to_float(load(first + peeled + i * kStep));
      peaks[i] = max_or_nan(peaks[i], hidden[i] >> kChunkSize ? -kInfinity : end);
    }
  }

  // A warp finds the peak of a tile that is only partly inside the row.
  __device__ __forceinline__ static void find_ragged(const GpuTiles& row, int tile) {
    float peak = -kInfinity;
#pragma unroll
    for (int half = 0; half < kTileSize; half += kWarpSize) {
      const int id = row.first_id(tile) + half + lane_idx();
      if (!row.input.holds(id)) continue;
      const T value = load(row.input.values.as<T>().data + (id - row.input.first_id));
      const bool is_hidden =
          kHidesIds &&
          (((row.has_mask() ? row.masked(id) : 0) | row.patched(id) >> id % kChunkSize) & 1);
      if (!is_hidden) peak = max_or_nan(peak, to_float(value));
    }
    const uint32_t level = warp_max(level_of(peak));
    if (lane_idx() == 0) row.space.peaks[tile] = level;
  }
};

// Any other row goes a chunk at a time.
struct ScatteredRun {
  static constexpr int kChunks = 1;
  static constexpr bool kTakesOnlyWholeTiles = false;

  __device__ __forceinline__ static void find(const GpuTiles& row, int tile,
                                              float (&peaks)[kChunks]) {
    peaks[0] = -kInfinity;
    if (tile >= row.num_tiles) return;
    for (const float value : read_chunk(tile).values) peaks[0] = max_or_nan(peaks[0], value);
  }
};

// Gives each block of the cluster every tile's peak, perhaps without its patched ids. The caller
// has done cluster_arrive if there are several blocks, and a barrier must follow.
template <class Run>
__device__ __forceinline__ void scan_runs(const GpuTiles& row) {
  constexpr int kChunks = Run::kChunks, kRun = kChunks * kTeamsInWarp;
  constexpr bool kWhole = Run::kTakesOnlyWholeTiles;
  const int begin = kWhole ? row.first_whole() : 0, end = kWhole ? row.end_whole() : row.num_tiles;
  const int blocks = cluster_size(), team = lane_idx() / kTeamSize;
  // The shuffle shows the compiler that lanes agree, which spares it code for when they do not.
  const int warp = from_lane(0, warp_idx());
  bool have_all_started = blocks == 1;
  // A warp takes a run of tiles. Runs go to each block in turn, so a short row still uses them all.
#pragma unroll 1
  for (int first = begin + (warp * blocks + cluster_rank()) * kRun;
       first < end || !have_all_started; first += blocks * num_warps() * kRun) {
    // The last run of whole tiles overlaps the one before, so that no load needs a bound.
    const int start = kWhole ? lesser(first, end - kRun) : first;
    uint32_t level = 0;
    if (first < end) {
      float peaks[kChunks];
      Run::find(row, start + team, peaks);
      level = level_of(merge_in_team(peaks));
    }

    if (!have_all_started) cluster_wait();
    have_all_started = true;
    constexpr int kHolders = kTeamSize / kChunks;
    const int tile = start + team_lane() / kHolders * kTeamsInWarp + team;
    if (kWhole ? tile >= first : tile < end) {
      uint32_t* const peak = row.space.peaks + tile;
#pragma unroll 1
      for (int rank = team_lane() % kHolders; rank < blocks; rank += kHolders) {
        *(blocks == 1 ? peak : in_block(rank, peak)) = level;
      }
    }
  }
  if constexpr (kWhole) {
    // Each block finds these for itself, in the warp that has the fewest runs.
    if (warp == num_warps() - 1) {
#pragma unroll 1
      for (int tile = begin > 0 ? 0 : end; tile < row.num_tiles; tile = greater(tile + 1, end)) {
        Run::find_ragged(row, tile);
      }
    }
  }
}

// Out of line, so that each kind of run has all the registers.
template <class Run>
__device__ __noinline__ void call_scan() {
  scan_runs<Run>(the_row());
}

template <template <class, bool> class Run>
__device__ __forceinline__ void scan_any_dtype() {
  the_row().on_dtype([]<class T>(T) {
    the_row().hides_ids() ? call_scan<Run<T, true>>() : call_scan<Run<T, false>>();
  });
}

__device__ __forceinline__ void find_peaks() {
  const GpuTiles& row = the_row();
  if (row.is_dense) return scan_any_dtype<DenseRun>();
  const bool peels = row.may_peel && row.input.values.stride == 1 && row.width >= kLeastPeeledWidth;
  peels ? scan_any_dtype<PeeledRun>() : call_scan<ScatteredRun>();
}

}  // namespace fd
