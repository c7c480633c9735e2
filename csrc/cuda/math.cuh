// Activations, from the special function unit.
#pragma once

#include "cuda/intrinsics.cuh"

namespace fd {

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }

__device__ __forceinline__ float silu(float x) { return x / (1 + fast_exp(-x)); }

// cap * tanh(x / cap), to within a few roundings of `cap`.
__device__ __forceinline__ float soft_cap(float x, float cap) {
  return cap - 2 * cap * fast_reciprocal(1 + fast_exp(2 * x * fast_reciprocal(cap)));
}

}  // namespace fd
