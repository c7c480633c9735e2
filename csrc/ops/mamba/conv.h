// causal_conv1d: a depthwise convolution over each sequence and the inputs that its slot keeps.
#pragma once

#include "core/sequences.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

struct ConvParams {
  static constexpr int kMostTaps = 16;

  AnyMatrix x, weight;
  AnyVector bias;
  AnyArray<3> state;
  Sequences sequences;
  bool silu;
  AnyMatrix out;

  FD_SHARED int taps() const { return static_cast<int>(weight.cols); }

  // With tiles no shorter than the state, only a span's head reads it. The head writes it too,
  // from the span's last rows, so pieces can run in any order.
  template <int kTile>
  FD_SHARED Pieces pieces() const {
    static_assert(kTile >= kMostTaps - 1);
    return {sequences, kTile};
  }
};

template <Isa>
void run_simd(const ConvParams& params);
void run_cuda(const ConvParams& params, Gpu& gpu);

}  // namespace fd
