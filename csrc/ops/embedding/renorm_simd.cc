#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/embedding/renorm.h"

namespace fd {
namespace {

struct Row {
  AnyVector elements;

  template <class Combine, class Term>
  FD_SHARED float reduce(Combine combine, Term term) const {
    const auto terms_at = [&, row = elements](int64_t at) {
      Floats x = load_floats(row, at);
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes; ++lane) x[lane] = term(fabsf(x[lane]));
      return x;
    };
    // Two chains, since one would wait on its own additions.
    Floats even = splat(combine.kStart), odd = even;
    int64_t at = 0;
    for (; at + 2 * kLanes <= elements.size; at += 2 * kLanes) {
      even = combine(even, terms_at(at));
      odd = combine(odd, terms_at(at + kLanes));
    }
    for (; at < elements.size; at += kLanes) {
      const auto left = static_cast<int32_t>(elements.size - at);
      even = lane_index() < left ? combine(even, terms_at(at)) : even;
    }
    return reduce_lanes(combine(even, odd), combine);
  }
};

int64_t row_bytes(const AnyMatrix& weight) { return weight.cols * size_of(weight.dtype); }

// Where each distinct row is first looked up.
std::vector<int32_t> first_positions(const Lookups& lookups) {
  std::vector<bool> seen(lookups.rows + 1);
  seen[lookups.rows] = true;
  std::vector<int32_t> positions;
  for (int32_t position = 0; position < lookups.size(); ++position) {
    const int64_t row = lookups.row_at(position);
    if (!seen[row]) positions.push_back(position);
    seen[row] = true;
  }
  return positions;
}

}  // namespace

template <>
void run_simd<kIsa>(const NormsParams& params) {
  parallel_for(params.lookups.size(), row_bytes(params.weight), [&](int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) {
      const int64_t row = params.lookups.row_at(position);
      const bool is_held = row < params.weight.rows;
      params.norms.set(position, is_held ? norm_of(Row{params.weight[row]}, params.norm_type) : 0);
    }
  });
}

template <>
void run_simd<kIsa>(const RenormParams& params) {
  const std::vector<int32_t> positions = first_positions(params.lookups);
  parallel_for(positions.size(), 2 * row_bytes(params.weight), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const AnyVector row = params.weight[params.lookups.row_at(positions[i])];
      const float norm =
          params.norms.data ? params.norms[positions[i]] : norm_of(Row{row}, params.norm_type);
      if (!params.is_too_long(norm)) continue;
      const float scale = params.scale_for(norm);
      for (int64_t at = 0; at < row.size; at += kLanes) {
        store_floats(row, at, load_floats(row, at) * scale);
      }
    }
  });
}

}  // namespace fd
