// The plain kernel. A block attends for one token, with query heads that share a head of keys and
// values, so that those are read once. Teams of lanes take the keys in turn, each with a running
// softmax.
#pragma once

#include "cuda/quad.cuh"
#include "cuda/reduce.cuh"
#include "ops/attention/shares.cuh"

namespace fd {
namespace {

constexpr int kThreads = 128;
constexpr int kKeysInFlight = 4;                       // for each team
constexpr int kQuads = 2, kLaneCols = kQuads * kQuad;  // a lane's part of a head
constexpr int kFewestLanes = 8, kMostTeams = kThreads / kFewestLanes;

// One block's work. It has room for kHeads query heads.
template <class T, int kHeads, bool kWhole>
class Attender {
 public:
  // In merging, a thread has one head, and every kMergers-th column of it.
  static constexpr int kMergers = kThreads / kHeads;
  using Merged = Softmax<AttentionParams::kMostHeadSize / kMergers>;

  __device__ __forceinline__ Attender(const AttentionParams& params, const Span& span, int kv_head,
                                      int team_lanes)
      : params_(params), team_lanes_(team_lanes), span_(span), kv_head_(kv_head) {}

  // The rest of the room is zeros. It ends with a barrier.
  __device__ __forceinline__ void load_queries(int64_t token, int first_head, int heads) const {
    const int head = threadIdx.x / kMergers;
#pragma unroll 4
    for (int col = threadIdx.x % kMergers; col < team_cols(); col += kMergers) {
      const bool is_given = head < heads && col < params_.head_size();
      memory().queries[head][col / kQuad].values[col % kQuad] =
          is_given ? to_float(params_.q[token][first_head + head].template as<T>()[col]) : 0;
    }
    __syncthreads();
  }

  __device__ __forceinline__ Merged attend_to_share(int share, int64_t length) const {
    Softmax<kLaneCols> own[kHeads];
    for (int64_t begin = share * kSegment; begin < length; begin += kShares * kSegment) {
      const int64_t end = lesser(begin + kSegment, length);
      // Every team makes every round, since a shuffle needs the whole warp.
#pragma unroll 1
      for (int64_t first = greater(begin, params_.first_key(length - 1)); first < end;
           first += kKeysInFlight * num_teams()) {
        attend_to_keys(first + team_idx(), end, own);
      }
    }
    return merge_teams(own);
  }

 private:
  struct Memory {
    Quad<float> queries[kHeads][AttentionParams::kMostHeadSize / kQuad];
    Quad<float> sums[kHeads][kThreads * kQuads];  // team after team
    float peaks[kHeads][kMostTeams], totals[kHeads][kMostTeams];
  };

  __device__ __forceinline__ static Memory& memory() { return shared<Memory>(); }
  __device__ __forceinline__ int team_cols() const { return team_lanes_ * kLaneCols; }
  __device__ __forceinline__ int num_teams() const { return kThreads >> team_shift(); }
  __device__ __forceinline__ int team_idx() const { return threadIdx.x >> team_shift(); }
  __device__ __forceinline__ int team_shift() const { return lowest_bit(team_lanes_); }

  __device__ __forceinline__ int quad_idx(int part) const {
    return part * team_lanes_ + (threadIdx.x & (team_lanes_ - 1));
  }

  // This head's row in a cache, or in `k` or `v`. Indexing by the dtype's size would cost
  // registers.
  template <int kRank>
  __device__ __forceinline__ Vector<T> typed_row(const AnyArray<kRank>& array, int64_t first,
                                                 int64_t row = 0) const {
    const int64_t offset =
        first * array.strides[0] + kv_head_ * array.strides[1] + row * array.strides[2];
    return {reinterpret_cast<T*>(array.data) + offset, params_.head_size(),
            array.strides[kRank - 1]};
  }

  __device__ __forceinline__ void attend_to_keys(int64_t first, int64_t end,
                                                 Softmax<kLaneCols> (&own)[kHeads]) const {
    Quad<T> keys[kKeysInFlight][kQuads], values[kKeysInFlight][kQuads];
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const int64_t position = first + i * num_teams();
      // This call's own come from its arguments, so no block waits for the one that appends them.
      const bool is_cached = position < span_.past;
      const Place place = is_cached ? params_.place_of(span_, position) : Place{};
      const int64_t token = span_.begin + position - span_.past;
      const auto row_of = [&](const AnyArray<4>& cache, const AnyArray<3>& given) {
        return is_cached ? typed_row(cache, place.page, place.row) : typed_row(given, token);
      };
      Vector<T> key = row_of(params_.key_cache, params_.k),
                value = row_of(params_.value_cache, params_.v);
      if (position >= end) key.size = value.size = 0;
#pragma unroll
      for (int part = 0; part < kQuads; ++part) {
        keys[i][part] = load_quad<kWhole>(key, quad_idx(part) * kQuad);
        values[i][part] = load_quad<kWhole>(value, quad_idx(part) * kQuad);
      }
    }
    float scores[kHeads][kKeysInFlight] = {};
    multiply(keys, scores);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      float highest = kLowestScore;
#pragma unroll
      for (int i = 0; i < kKeysInFlight; ++i) {
        float& score = scores[head][i];
        score *= params_.scale;
        if (params_.softcap > 0) score = soft_cap(score, params_.softcap);
        score = first + i * num_teams() < end ? score : -kInfinity;
        highest = fmaxf(highest, score);
      }
      own[head].raise(highest);
#pragma unroll
      for (int i = 0; i < kKeysInFlight; ++i) {
        own[head].add(scores[head][i], 1,
                      [&](int col) { return values[i][col / kQuad][col % kQuad]; });
      }
    }
  }

  // Each query's product with each of the team's keys.
  __device__ __forceinline__ void multiply(const Quad<T> (&keys)[kKeysInFlight][kQuads],
                                           float (&products)[kHeads][kKeysInFlight]) const {
    const auto for_each_product = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kHeads * kKeysInFlight; ++i) {
        body(products[i / kKeysInFlight][i % kKeysInFlight], i / kKeysInFlight, i % kKeysInFlight);
      }
    };
#pragma unroll
    for (int part = 0; part < kQuads; ++part) {
      for_each_product([&](float& product, int head, int key) {
        const Quad<float> query = memory().queries[head][quad_idx(part)];
#pragma unroll
        for (int i = 0; i < kQuad; ++i) product = fmaf(query[i], keys[key][part][i], product);
      });
    }
#pragma unroll 1
    for (int distance = 1; distance < team_lanes_; distance *= 2) {
      for_each_product(
          [&](float& product, int, int) { product += from_lane(lane_idx() ^ distance, product); });
    }
  }

  __device__ __forceinline__ Merged merge_teams(const Softmax<kLaneCols> (&own)[kHeads]) const {
    Memory& memory = this->memory();
    const int team_quads = team_cols() / kQuad;
    __syncthreads();  // the last share has been read
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
#pragma unroll
      for (int part = 0; part < kQuads; ++part) {
        const float* sums = own[head].sums + part * kQuad;
        memory.sums[head][team_idx() * team_quads + quad_idx(part)] = {sums[0], sums[1], sums[2],
                                                                       sums[3]};
      }
      if (quad_idx(0) != 0) continue;
      memory.peaks[head][team_idx()] = own[head].peak;
      memory.totals[head][team_idx()] = own[head].total;
    }
    __syncthreads();

    const int head = threadIdx.x / kMergers;
    Merged merged;
    for (int team = 0; team < num_teams(); ++team)
      merged.peak = fmaxf(merged.peak, memory.peaks[head][team]);
#pragma unroll 1
    for (int team = 0; team < num_teams(); ++team) {
      merged.add(memory.peaks[head][team], memory.totals[head][team], [&](int i) {
        const int col = i * kMergers + threadIdx.x % kMergers;
        return col < team_cols() ? memory.sums[head][team * team_quads + col / kQuad][col % kQuad]
                                 : 0;
      });
    }
    return merged;
  }

  const AttentionParams& params_;
  const int team_lanes_;
  const Span span_;
  const int kv_head_;
};

}  // namespace
}  // namespace fd
