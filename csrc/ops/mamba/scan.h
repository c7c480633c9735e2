// selective_scan: the Mamba-2 recurrence. Each row of a head's state evolves on its own, so kernels
// spread rows over threads and walk the tokens in order.
#pragma once

#include "core/sequences.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

struct ScanParams {
  static constexpr int kMostStateSize = 256;

  AnyArray<3> x;
  AnyMatrix dt;
  AnyVector a;
  AnyArray<3> b, c;
  AnyVector d, dt_bias;
  AnyArray<4> state;
  Sequences sequences;
  float dt_min, dt_max;
  int64_t chunk_size;  // a GPU may cut a longer sequence, and scan its chunks side by side
  AnyArray<3> out;

  FD_SHARED int64_t heads() const { return x.sizes[1]; }
  FD_SHARED int64_t head_size() const { return x.sizes[2]; }
  FD_SHARED int state_size() const { return static_cast<int>(b.sizes[2]); }
  FD_SHARED int64_t groups() const { return b.sizes[1]; }

  // For a float or a vector of them. A NaN stays one.
  template <class Step>
  FD_SHARED Step clip(Step step) const {
    return step < dt_min ? dt_min : step > dt_max ? dt_max : step;
  }
};

template <Isa>
void run_simd(const ScanParams& params);
void run_cuda(const ScanParams& params, Gpu& gpu);

}  // namespace fd
