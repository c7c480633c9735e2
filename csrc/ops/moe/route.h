// moe_route: from a token's scores to its experts and their weights.
#pragma once

#include "core/views.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

struct RouteParams {
  static constexpr int kMostExperts = 1024;
  static constexpr float kLeastTotal = 1e-12f;

  AnyMatrix scores;
  AnyVector bias;
  bool sigmoid, renormalize;
  Matrix<int32_t> experts;
  Matrix<float> weights;

  // A number that is larger for a better expert, and that no two share. Without a bias the scores
  // themselves decide, so that no rounding of an exponential can tie or swap two of them.
  FD_SHARED uint64_t merit(int expert, float score, float probability) const {
    const float key = bias.data ? probability + bias.real(expert) : score;
    const uint32_t bits = bit_cast<uint32_t>(key == key ? key + 0.0f : -kInfinity);
    const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000;
    return uint64_t{ordered} << 32 | (kMostExperts - 1 - expert);
  }

  FD_SHARED static int expert_of(uint64_t merit) { return kMostExperts - 1 - merit % kMostExperts; }

  FD_SHARED float divisor(float total) const {
    return !renormalize ? 1 : total < kLeastTotal ? kLeastTotal : total;
  }
};

template <Isa>
void run_simd(const RouteParams& params);
void run_cuda(const RouteParams& params, Gpu& gpu);

}  // namespace fd
