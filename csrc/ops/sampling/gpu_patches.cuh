// A block builds the table of patches.h for a row.
#pragma once

#include "ops/sampling/gpu_tiles.cuh"

namespace fd {

// Sets each tile's first slot, and returns the number of patches.
__device__ __forceinline__ int number_patches(const PatchTable& table, int num_tiles) {
  struct Totals {
    int of_warp[kWarpSize];
  };
  Totals& totals = shared<Totals>();
  const int run = ceil_div<int>(num_tiles, blockDim.x);
  const int begin = threadIdx.x * run, end = lesser(begin + run, num_tiles);
  int own = 0;
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) own += count_bits(table.marks[tile]);
  const int through_own = warp_running_sum(own);
  if (lane_idx() == kWarpSize - 1) totals.of_warp[warp_idx()] = through_own;
  __syncthreads();

  const int of_warp = lane_idx() < num_warps() ? totals.of_warp[lane_idx()] : 0;
  const int through_warp = warp_running_sum(of_warp);
  int slot = from_lane(warp_idx(), through_warp - of_warp) + through_own - own;
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    table.starts[tile] = slot;
    slot += count_bits(table.marks[tile]);
  }
  return from_lane(kWarpSize - 1, through_warp);
}

// Repeated ids add up in list order. Each warp walks the whole list for its own share of the slots,
// and its lanes take turns.
__device__ __forceinline__ void add_biases(const PatchTable& table, const RowInput& input) {
  const Edits& edits = input.edits;
  const int origin = input.first_tile() * kTileSize;
  for (int64_t first = 0; first < edits.bias_ids.size; first += kWarpSize) {
    const int64_t i = first + lane_idx();
    const int64_t id = i < edits.bias_ids.size ? edits.bias_ids.integer(i) : -1;
    const int slot = input.holds(id) ? table.slot(static_cast<int>(id) - origin) : -1;
    const bool is_own = slot >= 0 && slot % num_warps() == warp_idx();
    const float bias = is_own ? edits.bias_values.number(i) : 0;
    for (unsigned turns = __ballot_sync(kAllLanes, is_own); turns != 0; turns &= turns - 1) {
      if (lane_idx() == lowest_bit(turns)) {
        table.patches[slot].value = add_bias(table.patches[slot].value, bias);
      }
      __syncwarp();
    }
  }
}

// Returns the number of patches. It ends with a barrier.
__device__ __noinline__ inline int build_patches() {
  const PatchTable& table = the_row().space.table;
  const RowInput& input = the_row().input;
  const Edits& edits = input.edits;
  const int num_tiles = input.num_tiles(), origin = input.first_tile() * kTileSize;
  const auto for_each_id = [&](auto body) {
    const auto walk = [&](const AnyVector& ids, uint32_t seen, bool is_counted) {
#pragma unroll 1
      for (int i = threadIdx.x; i < ids.size; i += blockDim.x) {
        const int64_t id = ids.integer(i);
        if (input.holds(id)) body(static_cast<int>(id) - origin, seen, is_counted);
      }
    };
    walk(edits.bias_ids, 0, false);
    walk(edits.prompt_ids, Patch::kSeen, false);
    walk(edits.output_ids, Patch::kSeen, true);
    walk(edits.draft_ids, Patch::kSeen, true);
  };

  const int most = static_cast<int>(lesser(edits.num_ids(), input.values.size));
#pragma unroll 1
  for (int slot = threadIdx.x; slot < most; slot += blockDim.x) table.patches[slot] = {};
  for (int tile = threadIdx.x; tile < num_tiles; tile += blockDim.x) table.marks[tile] = 0;
  __syncthreads();
  for_each_id([&](int place, uint32_t, bool) {
    atomicOr(reinterpret_cast<uint32_t*>(table.marks) + place / 32, 1u << place % 32);
  });
  __syncthreads();
  const int count = number_patches(table, num_tiles);
  __syncthreads();
  for_each_id([&](int place, uint32_t seen, bool is_counted) {
    Patch& patch = table.patches[table.slot(place)];
    atomicOr(&patch.id_and_seen, (origin + place) | seen);
    if (is_counted) atomicAdd(&patch.count, 1u);
  });
  __syncthreads();

#pragma unroll 1
  for (int slot = threadIdx.x; slot < count; slot += blockDim.x) {
    Patch& patch = table.patches[slot];
    const float stored = input.values.real(patch.id() - input.first_id);
    patch.value = is_allowed(edits.bitmask, patch.id()) ? stored : -kInfinity;
  }
  if (edits.bias_ids.size > 0) {
    __syncthreads();
    add_biases(table, input);
    __syncthreads();
  }
#pragma unroll 1
  for (int slot = threadIdx.x; slot < count; slot += blockDim.x)
    table.patches[slot].penalise(edits);
  __syncthreads();
  return count;
}

// The scan may leave patched ids out of their tiles' peaks, and this puts them in. It is a barrier.
__device__ __noinline__ inline void raise_peaks_to_patches(int num_patches) {
  const GpuTiles& row = the_row();
#pragma unroll 1
  for (int slot = threadIdx.x; slot < num_patches; slot += blockDim.x) {
    const Patch patch = row.space.table.patches[slot];
    atomicMax(row.space.peaks + (patch.id() - row.origin) / kTileSize, level_of(patch.value));
  }
  __syncthreads();
}

}  // namespace fd
