// quantize_weight: rounds a matrix to the layout of weight.h, with the same bits on every device.
#pragma once

#include "ops/quantized/weight.h"

namespace fd {

// Quantizes one group. `Real` and `Word` are a float and a uint32_t, or vectors of them with a lane
// for each output. `read(place)` gives the group's weights, with zeros to fill its last block.
template <class Real, class Word, class Read>
class GroupQuantizer {
 public:
  FD_SHARED GroupQuantizer(int bits, int64_t places, Read read)
      : bits_(bits), middle_(1 << (bits - 1)), places_(places), read_(read) {}

  // A bfloat16's value, or NaN if a weight is not finite. The weight of greatest size goes to about
  // the lowest level, since there is one more below zero than above it. Of eight scales near that
  // one, the least squared error wins, which takes a fifth off a model's KL divergence at 4 bits.
  FD_SHARED Real choose_scale() const {
    Real peak{}, spoiled{};
    for (int64_t place = 0; place < places_; ++place) {
      const Real weight = read_(place);
      peak = greater(weight, -weight) > greater(peak, -peak) ? weight : peak;
      spoiled += weight - weight;
    }
    Real best = scale_for(peak, 0), least = error_of(best, peak);
    for (int quarters = -4; quarters < 4; ++quarters) {
      if (quarters == 0) continue;
      const Real scale = scale_for(peak, quarters), error = error_of(scale, peak);
      best = error < least ? scale : best;
      least = error < least ? error : least;
    }
    return best + spoiled;
  }

  // The words count from the group's first.
  FD_SHARED Word word(int64_t index, Real scale) const {
    const Real factor = inverse(scale);
    const int count = 32 / bits_;
    Word packed{};
    for (int place = 0; place < count; ++place) {
      const Real level = nearest(read_(index * count + place) * factor) + (middle_ + kRounder);
      packed |= (bit_cast<Word>(level) & 255) << QuantizedWeight::shift_of(bits_, place);
    }
    return packed;
  }

 private:
  // Adding it rounds to an integer, and leaves that in the low bits.
  static constexpr float kRounder = 0x1.8p23f;

  FD_SHARED Real scale_for(Real peak, int quarters) const {
    const Word exact = bit_cast<Word>(peak / -(middle_ + 0.25f * quarters));
    return bit_cast<Real>((exact + 0x7fff + (exact >> 16 & 1)) & 0xffff0000);
  }

  FD_SHARED static Real inverse(Real scale) {
    return greater(scale, -scale) >= 0x1p-126f ? 1 / scale : Real{};
  }

  FD_SHARED Real nearest(Real steps) const {
    return lesser(greater(steps, Real{} - middle_), Real{} + (middle_ - 1)) + kRounder - kRounder;
  }

  // In units of the peak, so that no square overflows.
  FD_SHARED Real error_of(Real scale, Real peak) const {
    const Real factor = inverse(scale), unit = scale / peak;
    Real sum{};
    for (int64_t place = 0; place < places_; ++place) {
      const Real steps = read_(place) * factor, miss = nearest(steps) - steps;
      sum += miss * miss;
    }
    return sum * (unit * unit);
  }

  const int bits_;
  const float middle_;
  const int64_t places_;
  const Read read_;
};

struct QuantizeParams {
  AnyMatrix by_output;
  QuantizedWeight out;

  FD_SHARED int64_t blocks_in(int64_t group) const {
    return lesser(out.group_blocks, out.blocks - group * out.group_blocks);
  }

  FD_SHARED uint32_t* words_of(int64_t panel, int64_t group) const {
    return const_cast<uint32_t*>(out.words_of(panel, group * out.group_blocks));
  }
};

template <Isa>
void run_simd(const QuantizeParams& params);
void run_cuda(const QuantizeParams& params, Gpu& gpu);

}  // namespace fd
