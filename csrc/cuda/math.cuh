// Activations, mostly from the special function unit.
#pragma once

#include "cuda/intrinsics.cuh"

namespace fd {

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }

struct FastExp {
  __device__ __forceinline__ float operator()(float x) const { return fast_exp(x); }
};

__device__ __forceinline__ float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

__device__ __forceinline__ float silu(float x) { return x / (1 + fast_exp(-x)); }

// cap * tanh(x / cap). Near 0 the form with e^x would cancel, so a series takes over.
__device__ __forceinline__ float soft_cap(float x, float cap) {
  const float y = x * fast_reciprocal(cap), square = y * y;
  const float series = 1 + square * (-1 / 3.f + square * (2 / 15.f - square * (17 / 315.f)));
  return square < 1 / 16.f ? x * series : cap - 2 * cap * fast_reciprocal(1 + fast_exp(2 * y));
}

}  // namespace fd
