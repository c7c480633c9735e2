// rescale: (x + bias) * scale, softly capped, plus an addend, in the dtype of `out`. These are the
// steps between a model's larger ops, which then needs no arithmetic from a framework.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/layers/biased.h"

namespace fd {

struct RescaleParams {
  Biased x;
  float scale, softcap;  // a cap of 0 is none
  AnyMatrix addend, out;
};

template <Isa>
void run_simd(const RescaleParams& params);
void run_cuda(const RescaleParams& params, Gpu& gpu);

}  // namespace fd
