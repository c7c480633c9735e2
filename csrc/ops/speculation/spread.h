// build_sampling_params: each sequence's options, for each of its rows of logits.
#pragma once

#include "ops/padding/pack.h"

namespace fd {

// FastDeploy keeps seeds below 2^63 - 2. This never overflows, and a negative term wraps.
FD_SHARED int64_t advance_seed(int64_t seed, int64_t by) {
  constexpr int64_t kModulus = INT64_MAX - 1;
  const auto reduced = [](int64_t x) -> uint64_t {
    return x % kModulus + (x % kModulus < 0) * kModulus;
  };
  return static_cast<int64_t>((reduced(seed) + reduced(by)) % kModulus);
}

struct SpreadParams {
  static constexpr int kSeedsPerDraw = 4;

  Boundaries boundaries;
  Vector<const float> top_p;
  Vector<const int64_t> top_k, seeds;
  Vector<float> own_top_p;
  Vector<int64_t> own_top_k, own_seeds;

  FD_SHARED int64_t num_items() const { return own_seeds.size; }

  // A row that no sequence fills gets zeros.
  FD_SHARED void process(int64_t item) const {
    const int64_t row = boundaries.holder_of(item);
    own_top_p.set(item, row < 0 ? 0 : top_p[row]);
    own_top_k.set(item, row < 0 ? 0 : top_k[row]);
    own_seeds.set(item,
                  row < 0 ? 0 : advance_seed(seeds[row], kSeedsPerDraw * (item - boundaries[row])));
  }
};

struct AdvanceSeedsParams {
  Vector<int64_t> seeds;
  int64_t increment;
  // Checked here, where an item is a sequence.
  Vector<const int32_t> starts;
  Alarm bad_start;

  FD_SHARED int64_t num_items() const { return seeds.size; }

  FD_SHARED void process(int64_t row) const {
    const int32_t start = starts[row], end = starts[row + 1];
    seeds.set(row, advance_seed(seeds[row], increment));
    bad_start.check(start <= end && (row > 0 || start == 0));
  }
};

}  // namespace fd
