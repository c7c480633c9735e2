#include <algorithm>

#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/embedding/gather_backward.h"

namespace fd {
namespace {

// Each row's positions as a linked list, in rising order.
struct PositionLists {
  static constexpr int32_t kEnd = -1;

  explicit PositionLists(const Lookups& lookups)
      : first(lookups.rows + 1, kEnd), next(lookups.size()) {
    for (int32_t position = lookups.size() - 1; position >= 0; --position) {
      next[position] = std::exchange(first[lookups.row_at(position)], position);
    }
  }

  std::vector<int32_t> first, next;
};

template <class T>
void add_row(const AnyVector row, Floats* sums) {
  int64_t at = 0;
  if (row.stride == 1) {
    for (const T* from = row.as<T>().data; at + kLanes <= row.size; at += kLanes) {
      *sums++ += load_floats(from + at);
    }
  }
  for (; at < row.size; at += kLanes) *sums++ += load_singly(row, at);
}

template <class T>
void sum_rows(const GatherBackwardParams& params, const PositionLists& lists, int64_t begin,
              int64_t end) {
  const AnyMatrix& out = params.weight_grad;
  const int64_t vectors = vectors_for(out.cols);
  const auto sums = scratch_vectors(vectors);
  for (int64_t row = begin; row < end; ++row) {
    // Most rows of a vocabulary are never looked up, and a run of them is one memset.
    const int64_t unused = row;
    while (row < end && lists.first[row] == lists.kEnd) ++row;
    memset(out[unused].data, 0, (row - unused) * out.cols * sizeof(T));
    if (row == end) break;

    std::fill_n(sums.get(), vectors, Floats{});
    for (int32_t position = lists.first[row]; position != lists.kEnd;) {
      const AnyVector term = params.out_grad[position];
      position = lists.next[position];
      if (position != lists.kEnd) __builtin_prefetch(params.out_grad[position].data);
      add_row<T>(term, sums.get());
    }
    write_row(out[row], sums.get());
  }
}

}  // namespace

template <>
void run_simd<kIsa>(const GatherBackwardParams& params) {
  const PositionLists lists(params.lookups);
  const AnyMatrix& out = params.weight_grad;
  const int64_t cost = (1 + params.lookups.size() / out.rows) * out.cols * size_of(out.dtype);
  with_float_type(out.dtype, [&]<class T>(T) {
    parallel_for(out.rows, cost,
                 [&](int64_t begin, int64_t end) { sum_rows<T>(params, lists, begin, end); });
  });
}

}  // namespace fd
