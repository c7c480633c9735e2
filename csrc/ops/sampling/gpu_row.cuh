// The phases of row.h on the GPU.
//
// A cluster's blocks share the scan, and each gets every tile's peak. They then share each later
// phase too, unless the first block continues alone, which is quicker when little work is left.
// A phase that uses the list is always alone.
#pragma once

#include "ops/sampling/gpu_passes.cuh"
#include "ops/sampling/gpu_patches.cuh"
#include "ops/sampling/gpu_scan.cuh"

namespace fd {

// With room for what a job keeps.
inline constexpr int kStaticRowBytes =
    sizeof(KeyList) + sizeof(GpuTiles) + Tally::kSharedBytes + 4096;

struct GpuLookUp {
  // A lane for each, so that the loads wait side by side.
  template <class T, int kCount>
  __device__ __forceinline__ static void look_up(const PerRow<T> (&options)[kCount], int64_t item,
                                                 T (&values)[kCount]) {
    const T own = lane_idx() < kCount ? options[lane_idx()][item] : T{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = from_lane(i, own);
  }
};

class GpuRow : public GpuLookUp {
 public:
  __device__ __forceinline__ GpuRow(const RowsShape& shape, char* spill, bool may_peel)
      : shape_(shape), spill_(spill), may_peel_(may_peel) {
    update([](Progress& progress) { progress = {.blocks = cluster_size()}; });
  }

  __device__ __forceinline__ Key scan(const RowInput& input) {
    if (cluster_size() > 1) cluster_arrive();
    if (threadIdx.x == 0)
      shared<GpuTiles>() = GpuTiles(input, Workspace(shape_, spill_), may_peel_);
    Tally::open();
    __syncthreads();
    const int num_patches = the_row().is_patched ? build_patches() : 0;
    find_peaks();
    cluster_size() > 1 ? cluster_sync() : __syncthreads();
    if (num_patches > 0) raise_peaks_to_patches(num_patches);
    const Key best = find_best();
    update([&](Progress& progress) { progress.best = best; });
    return best;
  }

  __device__ __forceinline__ static bool continue_alone() {
    update([](Progress& progress) { progress.blocks = 1; });
    return cluster_rank() == 0;
  }

  __device__ __forceinline__ static bool leads() { return threadIdx.x == 0 && cluster_rank() == 0; }

  __device__ __forceinline__ static int width() { return the_row().width; }

  __device__ __forceinline__ static float value(int id) { return read_value(id); }

  template <class T>
  __device__ __forceinline__ static const T& keep(const T& value) {
    PerWarp<T>::update([&](T& kept) { kept = value; });
    return PerWarp<T>::get();
  }

  template <class Body>
  __device__ __forceinline__ static void for_each(int64_t count, Body body) {
    const int step = blocks() * blockDim.x;
#pragma unroll 4
    for (int i = cluster_rank() * blockDim.x + threadIdx.x; i < count; i += step) body(i);
  }

  __device__ __forceinline__ static int count(Key floor) { return count_in_tiles(blocks(), floor); }

  template <class Weights>
  __device__ __forceinline__ static Mass weigh(Key floor, const Weights weights) {
    if (floor >= progress().listed_from) return weigh_list(progress().list_size, floor, weights);
    return weigh_tiles(blocks(), floor, weights);
  }

  // The track has been kept.
  template <class Weights>
  __device__ __forceinline__ static Entrant race(Key floor, const Track<Weights>& track) {
    if (progress().best < floor) return {};
    if (floor >= progress().listed_from) {
      if (!progress().is_scored) score_list(progress().list_size, floor, track);
      update([](Progress& progress) { progress.is_scored = true; });
      return race_list(progress().list_size, floor);
    }
    Entrant leader = set_pace(blocks(), floor, progress().best, track);
    leader = Tally::reduce<TakeBest>(blocks(), leader);
    leader = race_tiles(blocks(), floor, leader, track);
    return Tally::reduce<TakeBest>(blocks(), leader);
  }

  __device__ __forceinline__ static Key floor_from_peaks(int k) {
    const bool by_tiles = goes_by_tiles(k, the_row().num_tiles);
    const int groups =
        by_tiles ? groups_of_tiles(k, the_row().num_tiles) : kSummitsPerThread * blockDim.x;
    if (k > groups) return kLowestFloor;
    by_tiles ? list_summits_of_tiles(the_row(), groups) : list_summits_of_ids();
    __syncthreads();
    return greater(select_key(groups, k), kLowestFloor);
  }

  __device__ __forceinline__ static Census collect(KeyRange range) {
    const bool has_end = range.end <= progress().best;
    const Census census = collect_agenda(set_agenda_to_floor(1, range.floor), range, has_end);
    update([&](Progress& progress) {
      const int sampled = census.within >> lowest_bit(range.spacing);
      progress.list_size = lesser(sampled, kListSize);
      const bool has_all = !has_end && range.spacing == 1 && census.within <= kListSize;
      progress.listed_from = has_all ? range.floor : kNothingListed;
    });
    return census;
  }

  __device__ __forceinline__ static Key listed(int rank) {
    return select_key(progress().list_size, rank);
  }

  template <class Emit>
  __device__ __forceinline__ static void rank_list(Emit emit) {
    emit_ranks(progress().list_size, emit);
  }

 private:
  struct Progress {
    int blocks, list_size = 0;
    bool is_scored = false;
    Key best = kNoKey;
    Key listed_from = kNothingListed;  // the list has every key from here up
  };

  __device__ __forceinline__ static const Progress& progress() { return PerWarp<Progress>::get(); }
  __device__ __forceinline__ static int blocks() { return progress().blocks; }

  template <class Change>
  __device__ __forceinline__ static void update(Change change) {
    PerWarp<Progress>::update(change);
  }

  const RowsShape& shape_;
  char* const spill_;
  const bool may_peel_;
};

}  // namespace fd
