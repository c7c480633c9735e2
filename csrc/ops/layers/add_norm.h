// add_norm: adds a branch's output to the residual stream, and normalises it for the next branch.
#pragma once

#include "cpu/isa.h"
#include "cuda/runtime.h"
#include "ops/layers/biased.h"

namespace fd {

// All have one dtype, but the residual may be float32 instead.
struct AddNormParams {
  AnyMatrix residual;
  Biased update;
  AnyVector weight, bias;
  float eps;
  float weight_offset;  // added to each weight
  bool subtracts_mean;  // LayerNorm does, and RMSNorm does not
  AnyMatrix out;
};

template <Isa>
void run_simd(const AddNormParams& params);
void run_cuda(const AddNormParams& params, Gpu& gpu);

}  // namespace fd
