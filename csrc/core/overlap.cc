#include "core/overlap.h"

#include <cstdlib>

namespace fd {
namespace {

struct Range {
  int64_t begin, end;
};

// The addresses that `tensor` covers, leaving out each dimension whose steps are multiples of
// `period` bytes. A period of 0 leaves out none.
Range addresses(Tensor tensor, int64_t period) {
  for (int dim = 0; period > 0 && dim < tensor.rank; ++dim) {
    if (tensor.strides[dim] * size_of(tensor.dtype) % period == 0) tensor.sizes[dim] = 1;
  }
  const auto [low, high] = tensor.byte_span();
  const auto base = reinterpret_cast<int64_t>(tensor.data);
  return {base + low, base + high};
}

}  // namespace

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.numel() == 0) return false;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    const int64_t step = std::abs(tensor.strides[dim]);
    int64_t inner_reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      const int64_t other_step = std::abs(tensor.strides[other]);
      if (other != dim && other_step <= step) inner_reach += other_step * (tensor.sizes[other] - 1);
    }
    if (tensor.sizes[dim] > 1 && step <= inner_reach) return true;
  }
  return false;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (a.device != b.device || a.numel() == 0 || b.numel() == 0) return false;
  const Range whole_a = addresses(a, 0), whole_b = addresses(b, 0);
  if (whole_a.end <= whole_b.begin || whole_b.end <= whole_a.begin) return false;

  // Columns of one buffer interleave, but take different parts of each row's period.
  for (int dim = 0; dim < a.rank; ++dim) {
    const int64_t period = std::abs(a.strides[dim]) * size_of(a.dtype);
    if (period == 0) continue;
    const Range part_a = addresses(a, period), part_b = addresses(b, period);
    const int64_t gap = ((part_b.begin - part_a.begin) % period + period) % period;
    if (gap >= part_a.end - part_a.begin && gap + part_b.end - part_b.begin <= period) return false;
  }
  return true;
}

}  // namespace fd
