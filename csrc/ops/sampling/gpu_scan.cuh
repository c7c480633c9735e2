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

  __device__ __forceinline__ static void find(int tile, float (&peaks)[kChunks]) {
    const GpuTiles& row = the_row();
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

// Any other row goes a chunk at a time.
struct ScatteredRun {
  static constexpr int kChunks = 1;

  __device__ __forceinline__ static void find(int tile, float (&peaks)[kChunks]) {
    peaks[0] = -kInfinity;
    if (tile >= the_row().num_tiles) return;
    for (const float value : read_chunk(tile).values) peaks[0] = max_or_nan(peaks[0], value);
  }
};

// Gives each block of the cluster every tile's peak, perhaps without its patched ids. The caller
// has done cluster_arrive if there are several blocks, and a barrier must follow.
template <class Run>
__device__ __noinline__ void scan_runs() {
  constexpr int kChunks = Run::kChunks, kRun = kChunks * kTeamsInWarp;
  const GpuTiles& row = the_row();
  const int blocks = cluster_size(), team = lane_idx() / kTeamSize;
  bool have_all_started = blocks == 1;
  // A warp takes a run of tiles. Runs go to each block in turn, so a short row still uses them all.
#pragma unroll 1
  for (int first = (warp_idx() * blocks + cluster_rank()) * kRun; first < row.num_tiles;
       first += blocks * num_warps() * kRun) {
    float peaks[kChunks];
    Run::find(first + team, peaks);
    const uint32_t level = level_of(merge_in_team(peaks));

    if (!have_all_started) cluster_wait();
    have_all_started = true;
    constexpr int kHolders = kTeamSize / kChunks;
    const int tile = first + team_lane() / kHolders * kTeamsInWarp + team;
    if (tile < row.num_tiles) {
      uint32_t* const peak = row.space.peaks + tile;
#pragma unroll 1
      for (int rank = team_lane() % kHolders; rank < blocks; rank += kHolders) {
        *(blocks == 1 ? peak : in_block(rank, peak)) = level;
      }
    }
  }
  if (!have_all_started) cluster_wait();
}

__device__ __forceinline__ void find_peaks() {
  if (!the_row().is_dense) return scan_runs<ScatteredRun>();
  the_row().on_dtype([]<class T>(T) {
    the_row().hides_ids() ? scan_runs<DenseRun<T, true>>() : scan_runs<DenseRun<T, false>>();
  });
}

}  // namespace fd
