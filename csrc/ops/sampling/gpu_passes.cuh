// The passes over a row's tiles that follow the scan.
//
// What they share, and what few rows need, is in functions that stay out of line. The passes that
// call those are inline: with calls within calls, a kernel would not fit its 64 registers.
#pragma once

#include "ops/sampling/gpu_list.cuh"
#include "ops/sampling/gpu_tiles.cuh"

namespace fd {

// Calls body(tile) for this thread's share of the tiles, of which `blocks` each take a part. Runs
// of a warp's width go to each block in turn, which spreads the likely tokens.
template <class Body>
__device__ __forceinline__ void for_own_tiles(const GpuTiles& row, int blocks, Body body) {
  const int rank = blocks == 1 ? 0 : cluster_rank();
#pragma unroll 1
  for (int tile = (warp_idx() * blocks + rank) * kWarpSize + lane_idx(); tile < row.num_tiles;
       tile += blocks * blockDim.x) {
    body(tile);
  }
}

// Gathers this block's wanted tiles, so that the few that a pass needs load side by side. Returns
// their number, and is a barrier.
template <class IsWanted>
__device__ __forceinline__ int set_agenda(const GpuTiles& row, int blocks, IsWanted is_wanted) {
  Counters& size = Tally::fresh_counters();
  for_own_tiles(row, blocks, [&](int tile) {
    if (is_wanted(tile)) row.space.agenda[atomicAdd(size, 1u)] = tile;
  });
  __syncthreads();
  return size[0];
}

__device__ __noinline__ inline int set_agenda_to_floor(int blocks, Key floor) {
  const Cut cut(floor);
  return set_agenda(the_row(), blocks, [&](int tile) { return the_row().may_admit(cut, tile); });
}

// Calls body(chunk, tile) for this lane's chunks of the agenda.
template <class Body>
__device__ __forceinline__ void for_each_chunk(int agenda_size, Body body) {
#pragma unroll 1
  for (int i = team_idx(); i < agenda_size; i += num_teams()) {
    const int tile = the_row().space.agenda[i];
    body(read_chunk(tile), tile);
  }
}

// The row's best key, from the peaks. It has one barrier, since each warp reads the best tile.
__device__ __forceinline__ Key find_best() {
  Key tile = kNoKey;
  for_own_tiles(the_row(), 1,
                [&](int i) { tile = greater(tile, make_key(the_row().space.peaks[i], i)); });
  tile = Tally::reduce<TakeBest>(1, tile);
  if (!is_token(tile)) return tile < kLowestFloor ? kNoKey : kNanKey;
  Key best = kNoKey;
  if (lane_idx() < kTeamSize) {
    const Chunk chunk = read_chunk(id_of(tile));
    const uint32_t found = chunk.admitted_by(Cut(last_tie(tile)));
    if (found != 0) best = make_key(level_of_key(tile), chunk.first_id + lowest_bit(found));
  }
  return TakeBest::of_warp(best);
}

// A summit is a key that some token of a group reaches. So the k-th highest summit is a floor for k
// tokens, and a close one if few of those share a group. These two fill the list with summits.

// Whether groups of tiles give a close floor for this k, and how many groups.
FD_SHARED bool goes_by_tiles(int64_t k, int num_tiles) { return k <= 128 && 4 * k <= num_tiles; }

FD_SHARED int groups_of_tiles(int k, int num_tiles) {
  return lesser(k <= 64 ? 256 : 512, num_tiles);
}

// Groups of tiles, dealt out in turn since likely tokens crowd the low ids. A tile's summit has its
// last id, so that a mass of ties leaves only the first few tiles.
__device__ __forceinline__ void list_summits_of_tiles(const GpuTiles& row, int groups) {
#pragma unroll 1
  for (int group = threadIdx.x; group < groups; group += blockDim.x) {
    Key summit = kNoKey;
#pragma unroll 1
    for (int tile = group; tile < row.num_tiles; tile += groups) {
      summit = greater(summit, make_key(row.space.peaks[tile], row.first_id(tile + 1) - 1));
    }
    the_list().keys[group] = summit;
  }
}

// For a k at which many of the best tokens share a tile. It reads the row again.
inline constexpr int kSummitsPerThread = kListSize / kMostRowThreads;

__device__ __noinline__ inline void list_summits_of_ids() {
  float highest[kSummitsPerThread];
  int ids[kSummitsPerThread];
#pragma unroll
  for (int i = 0; i < kSummitsPerThread; ++i)
    highest[i] = -kInfinity, ids[i] = i * blockDim.x + threadIdx.x;
#pragma unroll 1
  for (int tile = team_idx(); tile < the_row().num_tiles; tile += num_teams()) {
    const Chunk chunk = read_chunk(tile);
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) {
      const int group = i % kSummitsPerThread;
      if (chunk.values[i] > highest[group])
        highest[group] = chunk.values[i], ids[group] = chunk.first_id + i;
    }
  }
#pragma unroll
  for (int i = 0; i < kSummitsPerThread; ++i) {
    the_list().keys[i * blockDim.x + threadIdx.x] = key_of(highest[i], ids[i]);
  }
}

__device__ __forceinline__ int count_in_tiles(int blocks, Key floor) {
  const int agenda_size = set_agenda_to_floor(blocks, floor);
  const Cut cut(floor);
  int count = 0;
  for_each_chunk(agenda_size,
                 [&](const Chunk& chunk, int) { count += count_bits(chunk.admitted_by(cut)); });
  return static_cast<int>(Tally::reduce<AddMasses>(blocks, Mass(count)));
}

template <class Weights>
__device__ __forceinline__ Mass weigh_tiles(int blocks, Key floor, const Weights weights) {
  const int agenda_size = set_agenda_to_floor(blocks, floor);
  const Cut cut(floor);
  Mass total = 0;
  for_each_chunk(agenda_size, [&](const Chunk& chunk, int) {
    typename Weights::template Sum<float> sum;
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) {
      const float value = chunk.values[i];
      sum.add(value >= cut.least_for(chunk.first_id + i) ? weights.mass(value) : 0);
    }
    total += sum.total();
  });
  return Tally::reduce<AddMasses>(blocks, total);
}

// Returns the whole block's census, and is a barrier. `has_end` says that some key is above.
__device__ __forceinline__ Census collect_agenda(int agenda_size, KeyRange range, bool has_end) {
  Counters& counters = Tally::fresh_counters();
  const Cut cut(range.floor), too_high(range.end);
  const int shift = lowest_bit(range.spacing);
  for_each_chunk(agenda_size, [&](const Chunk& chunk, int) {
    uint32_t admitted = chunk.admitted_by(cut);
    if (has_end && admitted != 0) {
      const uint32_t higher = chunk.admitted_by(too_high);
      if (higher != 0) atomicAdd(counters, count_bits(higher));
      admitted &= ~higher;
    }
    if (admitted == 0) return;
#pragma unroll 1
    for (uint32_t number = atomicAdd(counters + 1, count_bits(admitted));
         admitted != 0 && number >> shift < kListSize; admitted &= admitted - 1, ++number) {
      if (static_cast<int>(number) != sampled_for(number >> shift, range.spacing)) continue;
      the_list().keys[number >> shift] = chunk.key(lowest_bit(admitted));
    }
  });
  __syncthreads();
  return {static_cast<int>(counters[0]), static_cast<int>(counters[1])};
}

// Bounds the luck of this block's tiles, and finds a score to beat: each thread tries the holder of
// its most hopeful tile, and the last one the best token.
template <class Weights>
__device__ __forceinline__ Entrant set_pace(int blocks, Key floor, Key best,
                                            const Track<Weights>& track) {
  const GpuTiles& row = the_row();
  const Cut cut(floor);
  float hope = -kInfinity;
  int holder = -1;
  for_own_tiles(row, blocks, [&](int tile) {
    if (!row.may_admit(cut, tile)) return;
    const int number = row.first_id(tile) / kTileSize;
    const auto draw = track.clocks.of_tile(number);
    const float luck = row.space.luck[tile] = Clocks::luck_bound<float>(draw.first);
    const float bound = track.weights.log_weight(row.peak(tile)) + luck;
    if (bound > hope) hope = bound, holder = Clocks::holder<uint32_t>(number, draw);
  });
  Key key = holder >= 0 ? key_of(read_value(holder), holder) : kNoKey;
  if (threadIdx.x == blockDim.x - 1) key = best;
  Entrant leader;
  if (key >= floor) enter(track, key, kInfinity, leader);
  return leader;
}

// Races the tokens that could beat `leader`, which set_pace found. It has a barrier.
template <class Weights>
__device__ __forceinline__ Entrant race_tiles(int blocks, Key floor, Entrant leader,
                                              const Track<Weights>& track) {
  const GpuTiles& row = the_row();
  const Cut cut(floor);
  const int agenda_size = set_agenda(row, blocks, [&](int tile) {
    const float log_weight = track.weights.log_weight(row.peak(tile));
    return row.may_admit(cut, tile) && log_weight >= track.least_log_weight &&
           log_weight + row.space.luck[tile] >= leader.score;
  });
  for_each_chunk(agenda_size, [&](const Chunk& chunk, int tile) {
    const float luck = row.space.luck[tile];
    uint32_t hopeful = chunk.admitted_by(cut);
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) {
      if (track.weights.log_weight(chunk.values[i]) + luck < leader.score) hopeful &= ~(1u << i);
    }
#pragma unroll 1
    for (; hopeful != 0; hopeful &= hopeful - 1) {
      // Few tokens get this far, so they are read again and the chunk's registers are free.
      const int id = chunk.first_id + lowest_bit(hopeful);
      enter(track, key_of(read_value(id), id), luck, leader);
    }
  });
  return leader;
}

}  // namespace fd
