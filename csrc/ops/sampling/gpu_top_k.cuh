// The kernel of the commonest `sample`: a small top-k of a contiguous row with no edits.
//
// A step's large kernels push the sampler's code out of the caches, so its size is part of its
// time. Here the list holds every token that can win, which leaves no need for passes that weigh or
// race tiles, for estimates of the mass, or for a search for the best token before the k-th.
#pragma once

#include "ops/sampling/gpu_launch.cuh"
#include "ops/sampling/sample.h"

namespace fd {

// The limit on the width bounds the rounds of `list_top`.
inline bool suits_top_k_kernel(int64_t k, int64_t width) {
  return k > 0 && width >= kLeastPeeledWidth && width <= 1 << 18 &&
         goes_by_tiles(k, static_cast<int>(width / kTileSize));
}

// Lists the keys from `floor` up that fit, and returns how many there are. It is a barrier.
template <class T>
__device__ __forceinline__ int list_from(const GpuTiles& row, Key floor) {
  const Cut cut(floor);
  const int tiles = set_agenda(row, 1, [&](int tile) { return row.may_admit(cut, tile); });
  Counters& count = Tally::fresh_counters();
#pragma unroll 1
  for (int i = team_idx(); i < tiles; i += num_teams()) {
    // An id at a time, which suits any alignment. A ragged last tile overlaps the one before.
    const int own = row.first_id(row.space.agenda[i]);
    const int first = lesser(own, row.width - kTileSize) + team_lane();
    const T* const values = row.input.values.as<T>().data + first;
    uint32_t near = 0;
#pragma unroll
    for (int j = 0; j < kChunkSize; ++j) {
      near |= uint32_t{to_float(load(values + j * kTeamSize)) >= cut.value} << j;
    }
#pragma unroll 1
    for (; near != 0; near &= near - 1) {
      const int offset = lowest_bit(near) * kTeamSize;
      const Key key = key_of(to_float(load(values + offset)), first + offset);
      if (key < floor || first + offset < own) continue;
      const uint32_t place = atomicAdd(count, 1u);
      if (place < kListSize) the_list().keys[place] = key;
    }
  }
  __syncthreads();
  return from_lane(0, static_cast<int>(count[0]));  // as in scan_runs, for the compiler's sake
}

struct ListedTop {
  int size;   // 0 for a row that has no token, or has a NaN
  Key floor;  // the k-th key, or the lowest floor in a row of fewer tokens
};

// Lists the row's first k tokens, and perhaps more.
template <class T>
__device__ __forceinline__ ListedTop list_top(const GpuTiles& row, int k) {
  const int groups = groups_of_tiles(k, row.num_tiles);
  list_summits_of_tiles(row, groups);
  bool has_nan = false;
#pragma unroll 1
  for (int i = threadIdx.x; i < groups; i += blockDim.x) has_nan |= the_list().keys[i] >= kNanKey;
  if (__syncthreads_or(has_nan)) return {};

  Key floor = greater(select_key(groups, k), kLowestFloor);
  while (true) {
    const int count = list_from<T>(row, floor);
    if (count < k) return {count, kLowestFloor};
    // If the list overflows, its own k-th key is a floor that leaves out the rest of it.
    floor = select_key(lesser(count, kListSize), k);
    if (count <= kListSize) return {count, floor};
  }
}

// What `draw` gives, from the list alone.
__device__ __forceinline__ int draw_from_list(const ListedTop& top, const DrawOptions& options) {
  Key best = kNoKey;
#pragma unroll 1
  for (int i = lane_idx(); i < top.size; i += kWarpSize) best = greater(best, the_list().keys[i]);
  best = TakeBest::of_warp(best);
  if (options.is_greedy() || value_of(best) == kInfinity) return id_of(best);

  const Track<LogitWeights> track{
      {value_of(best), options.temperature}, options.clocks, options.least_log_weight()};
  score_list(top.size, top.floor, track);
  // The first round weighs all k tokens, and each later one those before the last winner.
  Mass total = 0;
  Key floor = top.floor, winner = kNoKey;
  while (true) {
    const Mass mass = weigh_list(top.size, floor, track.weights);
    if (winner != kNoKey && is_inside_top_p(mass, total, options.top_p)) return id_of(winner);
    total = greater(total, mass);
    winner = race_list(top.size, floor).key;
    if (options.top_p == 1 || winner == best) return id_of(winner);
    floor = winner + 1;
  }
}

template <class T, template <class, bool> class Run>
__global__ void __launch_bounds__(kMostRowThreads, 2)
    top_k_kernel(FD_PARAMS RowsLaunch<SampleParams> launch) {
  const SampleParams& params = launch.job;
  const int64_t item = cluster_idx();
  if (cluster_size() > 1) cluster_arrive();
  DrawOptions options;
  Edits none;
  const bool is_valid = params.options.read(GpuLookUp{}, item, {}, options, none);
  // Most of this is constant, so it takes few registers and need not be in shared memory.
  const Vector<T> logits = params.logits.as<T>()[item];
  const GpuTiles row({{reinterpret_cast<char*>(logits.data), params.logits.dtype, logits.size}},
                     Workspace({.width = logits.size}, nullptr), true);
  Tally::open();
  scan_runs<Run<T, false>>(row);
  cluster_size() > 1 ? cluster_sync() : __syncthreads();
  if (cluster_rank() > 0) return;
  const ListedTop top = list_top<T>(row, static_cast<int>(params.options.top_k().scalar));
  const int id = is_valid && top.size > 0 ? draw_from_list(top, options) : -1;
  if (threadIdx.x == 0) params.ids.set(item, id);
}

}  // namespace fd
