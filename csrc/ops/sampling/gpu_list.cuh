// A block's short list of distinct keys, and selection on it.
#pragma once

#include "cuda/reduce.cuh"
#include "ops/sampling/row.h"

namespace fd {

struct KeyList {
  Key keys[kListSize];
  unsigned long long low, high;  // atomics take this type

  // The key of that rank, from 1, among the first `size`. In each round every warp ranks one of its
  // own keys that lie between the bounds, which narrows them about eightfold.
  __device__ __forceinline__ Key select(int size, int rank) {
    __syncthreads();  // the list is complete, and the last selection's bounds have been read
    if (threadIdx.x == 0) low = 0, high = ~0ull;
    while (true) {
      __syncthreads();
      const Key below = low, above = high;
      if (below == above) return below;
      Key own = kNoKey;
      for (int i = warp_idx() + lane_idx() * num_warps(); i < size; i += blockDim.x) {
        if (keys[i] > below && keys[i] < above) own = keys[i];
      }
      __syncthreads();  // all have read the bounds

      // The middle one of the warp's, so that a sorted list is halved too.
      const unsigned offers = __ballot_sync(kAllLanes, own != kNoKey);
      if (offers == 0) continue;
      const bool is_middle = count_bits(offers >> lane_idx()) == (count_bits(offers) + 1) / 2;
      const Key pivot = from_lane(lowest_bit(offers & __ballot_sync(kAllLanes, is_middle)), own);
      int count = 0;
      for (int i = lane_idx(); i < size; i += kWarpSize) count += keys[i] >= pivot;
      count = warp_reduce(count, Sum{});
      if (lane_idx() == 0 && count >= rank) atomicMax(&low, pivot);
      if (lane_idx() == 0 && count <= rank) atomicMin(&high, pivot);
    }
  }

  template <class Emit>
  __device__ __forceinline__ void rank_all(int size, Emit emit) const {
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
      int rank = 0;
      for (int other = 0; other < size; ++other) rank += keys[other] > keys[i];
      emit(rank, keys[i]);
    }
  }
};

}  // namespace fd
