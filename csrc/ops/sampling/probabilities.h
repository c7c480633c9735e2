// FastDeploy's samplers, which start from probabilities. Their cuts go by value: ties all stay.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/sampling/draw.h"

namespace fd {

// Admits every value above zero.
inline constexpr Key kPositiveFloor = Key{0x80000001} << kIdBits;

FD_SHARED bool has_mass(Key best) {
  return best >= kPositiveFloor && is_token(best) && value_of(best) < kInfinity;
}

struct RejectionParams {
  AnyMatrix probs;
  PerRow<float> top_p;
  PerRow<int64_t> top_k;
  PerRow<int64_t> seed;  // the same for all rows
  Vector<int64_t> ids;

  RowsShape shape() const { return {probs.rows, probs.cols}; }

  template <class Row>
  FD_TWIN void process(int64_t item, Row& row) const {
    const Key best = row.scan({probs[item]});
    const float p = top_p[item];
    const int64_t k = top_k[item];
    const bool has_top_k = k > 0 && k < probs.cols;
    if (has_top_k && !row.continue_alone()) return;

    int64_t id = -1;
    if (has_mass(best) && p >= 0) {
      const Key kth = has_top_k ? last_tie(kth_key(row, static_cast<int>(k), best)) : kNoKey;
      const auto& track = row.keep(Track<ProbabilityWeights>{
          {value_of(best)}, {static_cast<uint64_t>(seed[item]), 0, static_cast<uint32_t>(item)}});
      id = id_of(race_within_top_p(row, track, greater(kth, kPositiveFloor),
                                   {best, kLowestFloor, lesser(p, 1.0f)},
                                   [](Key key) { return first_tie(key) + 1; }));
    }
    if (row.leads()) ids.set(item, id);
  }
};

// top_k_renorm_probs or min_p_sampling: a row's values below a limit become zero.
struct FilterParams {
  AnyMatrix probs;
  PerRow<int64_t> top_k;
  PerRow<float> min_p;
  Matrix<float> out;

  RowsShape shape() const { return {probs.rows, probs.cols}; }

  template <class Row>
  FD_TWIN void process(int64_t item, Row& row) const {
    const Key best = row.scan({probs[item]});
    const int64_t k = top_k[item];
    float least = -kInfinity, total = 1;
    if (has_mass(best) && k > 0 && k < probs.cols) {
      if (!row.continue_alone()) return;
      const Key floor = last_tie(kth_key(row, static_cast<int>(k), best));
      if (floor >= kPositiveFloor) {
        const Mass mass = row.weigh(floor, ProbabilityWeights{value_of(best)});
        least = value_of(floor);
        total = static_cast<float>(mass) / (Mass{1} << kMassBits) * value_of(best);
      }
    } else if (has_mass(best) && min_p[item] > 0) {
      least = min_p[item] * value_of(best);
    }
    const Vector<float> from = probs[item].as<float>();
    float* const to = out[item].data;
    row.for_each(from.size, [=](int64_t id) {
      const float value = from[id];
      store(to + id, value < least ? 0 : value / total);
    });
  }
};

template <Isa>
void run_simd(const RejectionParams& params);
void run_cuda(const RejectionParams& params, Gpu& gpu);

template <Isa>
void run_simd(const FilterParams& params);
void run_cuda(const FilterParams& params, Gpu& gpu);

}  // namespace fd
