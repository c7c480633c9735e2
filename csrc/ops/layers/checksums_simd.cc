#include "cpu/simd.h"
#include "cpu/threads.h"
#include "ops/layers/checksums.h"

namespace fd {
namespace {

// The compiler makes a vector loop of this where the stride is 1.
template <class Bits>
uint64_t checksum_of(const Vector<Bits>& row) {
  uint64_t sum = 0;
  for (int64_t col = 0; col < row.size; ++col) sum += checksum_term(row[col], col);
  return sum;
}

}  // namespace

template <>
void run_simd<kIsa>(const ChecksumParams& params) {
  const AnyMatrix& x = params.x;
  parallel_for(x.rows, x.cols * size_of(x.dtype), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      params.out.set(row, x.dtype == DType::kFloat32 ? checksum_of(x[row].as<uint32_t>())
                                                     : checksum_of(x[row].as<uint16_t>()));
    }
  });
}

}  // namespace fd
