// row_checksums: a number for each row of a matrix, which changes if any of its bits do. It shows
// whether someone has written a weight, in about the time that reading the weight takes.
#pragma once

#include "core/views.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace fd {

// A row's checksum is the sum of these. Each is one-to-one in `bits`, so a change of one element
// always shows. Mixing in the column makes a swap show, and the sum's order does not matter.
FD_SHARED uint64_t checksum_term(uint32_t bits, uint32_t col) {
  constexpr uint32_t kOdd = 0x9e3779b1;
  const uint32_t spread = (col + 1) * kOdd, key = (spread ^ spread >> 15) * kOdd | 1;
  return uint64_t{(bits ^ bits >> 16) + spread} * key;
}

struct ChecksumParams {
  AnyMatrix x;
  Vector<int64_t> out;
};

template <Isa>
void run_simd(const ChecksumParams& params);
void run_cuda(const ChecksumParams& params, Gpu& gpu);

}  // namespace fd
