// gated_rms_norm: gate, then normalise each group of channels.
#pragma once

#include "core/views.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

struct NormParams {
  AnyMatrix x, gate;
  AnyVector weight;
  int64_t group_size;
  float eps;
  AnyMatrix out;

  struct Group {
    AnyVector x, gate, weight, out;
  };

  FD_SHARED int64_t groups_per_row() const { return x.cols / group_size; }
  FD_SHARED int64_t num_groups() const { return x.rows * groups_per_row(); }

  FD_SHARED Group group(int64_t index) const {
    const int64_t row = index / groups_per_row(), first = index % groups_per_row() * group_size;
    return {x[row].slice(first, group_size),
            gate.data ? gate[row].slice(first, group_size) : AnyVector{},
            weight.slice(first, group_size), out[row].slice(first, group_size)};
  }
};

template <Isa>
void run_simd(const NormParams& params);
void run_cuda(const NormParams& params, Gpu& gpu);

}  // namespace fd
