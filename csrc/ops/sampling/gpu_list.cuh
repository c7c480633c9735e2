// A block's short list of distinct keys, and the phases that need nothing else.
//
// To race or weigh, each warp reads the whole list by itself. For the usual hundred keys that is
// quicker than a barrier, and it holds however many rounds top-p takes.
#pragma once

#include "ops/sampling/gpu_tally.cuh"

namespace fd {

struct KeyList {
  Key keys[kListSize];
  float scores[kListSize];  // NaN for a key that is not in the race
};

__device__ __forceinline__ KeyList& the_list() { return shared<KeyList>(); }

// The key of that rank, from 1, among the first `size`. It is a barrier, and must follow one.
//
// Each warp ranks one of its own keys that lie between the nearest known on either side, and shares
// what it found, until it has none left. Sixteen warps narrow the field about eightfold a round.
__device__ __noinline__ inline Key select_key(int size, int rank) {
  // A counter packs a key's nearness to the rank with its place. The first is for keys at or below.
  Counters& nearest = Tally::fresh_counters();
  constexpr uint32_t kExact = 2 * kListSize;
  const Key* const keys = the_list().keys;
  // Keys go to the warps in turn, each lane from another bank.
  const int first = lane_idx() * num_warps() + ((warp_idx() + lane_idx()) & (num_warps() - 1));
  while (true) {
    const uint32_t known = lane_idx() < 2 ? atomicOr(nearest + lane_idx(), 0u) : 0;
    const uint32_t low = from_lane(0, known), high = from_lane(1, known);
    if (low / kListSize == kExact) break;
    const Key floor = low ? keys[low % kListSize] + 1 : 0,
              end = high ? keys[high % kListSize] : ~0ull;
    int own = -1;
#pragma unroll 1
    for (int i = first; i < size; i += blockDim.x)
      own = keys[i] >= floor && keys[i] < end ? i : own;

    // The middle one of the warp's, so that a sorted list is halved too.
    const unsigned offers = __ballot_sync(kAllLanes, own >= 0);
    if (offers == 0) break;
    const bool is_middle = count_bits(offers >> lane_idx()) == (count_bits(offers) + 1) / 2;
    const int place = static_cast<int>(warp_max(own >= 0 && is_middle ? own : 0));
    const Key pivot = keys[place];
    uint32_t count = 0;
#pragma unroll 4
    for (int i = lane_idx(); i < size; i += kWarpSize) count += keys[i] >= pivot;
    const int past = static_cast<int>(warp_sum(count)) - rank;
    if (lane_idx() == (past < 0)) {
      atomicMax(nearest + lane_idx(), (kExact - greater(past, -past)) * kListSize + place);
    }
  }
  __syncthreads();
  return keys[nearest[0] % kListSize];
}

// Lets `key` take the lead, if it can. `luck_bound` is its tile's, and spares most tokens a clock.
template <class Weights>
__device__ __forceinline__ void enter(const Track<Weights>& track, Key key, float luck_bound,
                                      Entrant& leader) {
  const float log_weight = track.weights.log_weight(value_of(key));
  if (log_weight < track.least_log_weight || log_weight + luck_bound < leader.score) return;
  const Entrant entrant{log_weight + track.clocks.template luck<float, uint32_t>(id_of(key)), key};
  if (leader < entrant) leader = entrant;
}

// Scores the keys from `floor` up, for any number of races. It is a barrier.
template <class Weights>
__device__ __forceinline__ void score_list(int size, Key floor, const Track<Weights>& track) {
  KeyList& list = the_list();
#pragma unroll 1
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    Entrant entrant;
    if (list.keys[i] >= floor) enter(track, list.keys[i], kInfinity, entrant);
    list.scores[i] = entrant.key == kNoKey ? kNan : entrant.score;
  }
  __syncthreads();
}

__device__ __forceinline__ Entrant race_list(int size, Key floor) {
  const KeyList& list = the_list();
  Entrant leader;
#pragma unroll 1
  for (int i = lane_idx(); i < size; i += kWarpSize) {
    const Entrant entrant{list.scores[i], list.keys[i]};
    if (entrant.key >= floor && leader < entrant) leader = entrant;
  }
  return TakeBest::of_warp(leader);
}

template <class Weights>
__device__ __forceinline__ Mass weigh_list(int size, Key floor, const Weights weights) {
  static_assert(kListSize / kWarpSize <= kSumCapacity);
  typename Weights::template Sum<float> sum;
#pragma unroll 1
  for (int i = lane_idx(); i < size; i += kWarpSize) {
    const Key key = the_list().keys[i];
    sum.add(key >= floor ? weights.mass(value_of(key)) : 0);
  }
  return AddMasses::of_warp(sum.total());
}

template <class Emit>
__device__ __forceinline__ void emit_ranks(int size, Emit emit) {
  const Key* const keys = the_list().keys;
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    int rank = 0;
#pragma unroll 4
    for (int other = 0; other < size; ++other) rank += keys[other] > keys[i];
    emit(rank, keys[i]);
  }
}

}  // namespace fd
