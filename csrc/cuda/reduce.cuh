// Reductions over a warp, a block and a cluster. Every thread takes part and gets the result.
// Blocks are whole warps, and T is any trivial struct of 32-bit words.
#pragma once

#include "cuda/launch.cuh"

namespace fd {

struct Sum {
  template <class T>
  __device__ __forceinline__ T operator()(const T& a, const T& b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ __forceinline__ T operator()(const T& a, const T& b) const {
    return a < b ? b : a;
  }
};

struct Min {
  template <class T>
  __device__ __forceinline__ T operator()(const T& a, const T& b) const {
    return b < a ? b : a;
  }
};

__device__ __forceinline__ int lane_idx() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_idx() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ int num_warps() { return blockDim.x / kWarpSize; }

// `value` as the given lane holds it.
template <class T>
__device__ __forceinline__ T from_lane(int lane, const T& value) {
  static_assert(sizeof(T) % 4 == 0);
  struct Words {
    uint32_t word[sizeof(T) / 4];
  } words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.word) word = __shfl_sync(kAllLanes, word, lane);
  return bit_cast<T>(words);
}

// Reduces each aligned group of `width` lanes. `combine` is commutative, so all lanes agree.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine, int width = kWarpSize) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < width) value = combine(value, from_lane(lane_idx() ^ distance, value));
  }
  return value;
}

// The sum over this lane and those before it.
template <class T>
__device__ __forceinline__ T warp_running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T earlier = from_lane(greater(lane_idx() - distance, 0), value);
    if (lane_idx() >= distance) value += earlier;
  }
  return value;
}

// The number of warps is a power of two. It is also a barrier for the block.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  struct Partials {
    T of_warp[kWarpSize];
  };
  Partials& partials = shared<Partials>();
  value = warp_reduce(value, combine);
  __syncthreads();  // the previous reduction has been read
  if (lane_idx() == 0) partials.of_warp[warp_idx()] = value;
  __syncthreads();
  return warp_reduce(partials.of_warp[lane_idx() & (num_warps() - 1)], combine, num_warps());
}

// The number of blocks is a power of two.
template <class T, class Combine>
__device__ __forceinline__ T cluster_reduce(T value, Combine combine) {
  struct Partial {
    T of_block;
  };
  Partial& partial = shared<Partial>();
  value = block_reduce(value, combine);
  if (cluster_size() == 1) return value;
  if (threadIdx.x == 0) partial.of_block = value;
  cluster_sync();
  value = in_block(lane_idx() & (cluster_size() - 1), &partial)->of_block;
  cluster_sync();  // no block overwrites its partial, or exits, while another reads it
  return warp_reduce(value, combine, cluster_size());
}

}  // namespace fd
