// Activations, from the special function unit.
#pragma once

#include "cuda/intrinsics.cuh"

namespace fd {

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }

__device__ __forceinline__ float silu(float x) { return x / (1 + fast_exp(-x)); }

}  // namespace fd
