// Counters and reductions that cost one barrier each. Resetting or reusing their shared memory
// would take a second, so successive uses take turns at a few copies of it.
#pragma once

#include "cuda/reduce.cuh"
#include "ops/sampling/row.h"

namespace fd {

inline constexpr int kMostRowThreads = 512;

// A value that all of a warp's lanes agree on, kept in shared memory to spare their registers. Each
// warp has a copy of its own, so changing it takes no barrier. There is one of each type.
template <class T>
class PerWarp {
 public:
  __device__ __forceinline__ static const T& get() { return own(); }

  template <class Change>
  __device__ __forceinline__ static void update(Change change) {
    __syncwarp();
    if (lane_idx() == 0) change(own());
    __syncwarp();
  }

 private:
  __device__ __forceinline__ static T& own() { return shared<PerWarp>().of_warp_[warp_idx()]; }

  T of_warp_[kMostRowThreads / kWarpSize];
};

// Two words that start at zero. Threads change them by atomics, meet at a barrier, and read them.
using Counters = uint32_t[2];

struct AddMasses {
  __device__ __forceinline__ static Mass of_two(Mass a, Mass b) { return a + b; }

  // In three parts, whose sums fit 32 bits.
  __device__ __forceinline__ static Mass of_warp(Mass mass) {
    const auto part = [&](int shift) { return Mass{warp_sum(mass >> shift & 0x3fffff)} << shift; };
    return part(0) + part(22) + part(44);
  }
};

struct TakeBest {
  template <class T>
  __device__ __forceinline__ static T of_two(const T& a, const T& b) {
    return a < b ? b : a;
  }

  __device__ __forceinline__ static Key of_warp(Key key) {
    const uint32_t level = warp_max(level_of_key(key));
    return Key{level} << kIdBits | warp_max(level_of_key(key) == level ? key & kIdMask : 0);
  }

  __device__ __forceinline__ static Entrant of_warp(const Entrant& entrant) {
    const float score = value_at(warp_max(level_of(entrant.score)));
    return {score, of_warp(entrant.score == score ? entrant.key : kNoKey)};
  }
};

template <class T>
struct Partials {
  T of_warp[2][kLargestCluster * kMostRowThreads / kWarpSize];
};

// All of a block's threads make the same calls.
class Tally {
 public:
  static constexpr int kSharedBytes = sizeof(Partials<Mass>) + sizeof(Partials<Entrant>);

  // A barrier must come before the first use.
  __device__ __forceinline__ static void open() {
    PerWarp<Turns>::update([](Turns& turns) { turns = {}; });
    clear(0);
  }

  // Also clears the next ones. Their last reading was two uses, and so a barrier, ago.
  __device__ __forceinline__ static Counters& fresh_counters() {
    const int turn = PerWarp<Turns>::get().counters, next = turn == 2 ? 0 : turn + 1;
    PerWarp<Turns>::update([&](Turns& turns) { turns.counters = next; });
    clear(next);
    return shared<Sets>().in_turn[turn];
  }

  // Over this block, or over its whole cluster. Each warp leaves its part with every block, so that
  // none reads from a block that may have exited.
  template <class Combine, class T>
  __device__ __noinline__ static T reduce(int blocks, T value) {
    T* const partials = shared<Partials<T>>().of_warp[PerWarp<Turns>::get().partials];
    PerWarp<Turns>::update([](Turns& turns) { turns.partials ^= 1; });
    value = Combine::of_warp(value);
    if (blocks == 1) {
      if (lane_idx() == 0) partials[warp_idx()] = value;
      __syncthreads();
    } else {
      T* const own = partials + cluster_rank() * num_warps() + warp_idx();
      if (lane_idx() < blocks) *in_block(lane_idx(), own) = value;
      cluster_sync();
    }
    value = {};
#pragma unroll 1
    for (int i = lane_idx(); i < blocks * num_warps(); i += kWarpSize) {
      value = Combine::of_two(value, partials[i]);
    }
    return Combine::of_warp(value);
  }

 private:
  struct Turns {
    int counters, partials;
  };

  struct Sets {
    Counters in_turn[3];
  };

  __device__ __forceinline__ static void clear(int turn) {
    if (threadIdx.x < 2) shared<Sets>().in_turn[turn][threadIdx.x] = 0;
  }
};

}  // namespace fd
