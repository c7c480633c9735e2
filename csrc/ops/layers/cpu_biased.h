#pragma once

#include "cpu/simd_math.h"
#include "ops/layers/biased.h"

namespace fd {
namespace {

FD_SHARED Floats load_floats(const BiasedRow& row, int64_t at) {
  const Floats values = load_floats(row.values, at);
  return row.bias.data ? values + load_floats(row.bias, at) : values;
}

}  // namespace
}  // namespace fd
