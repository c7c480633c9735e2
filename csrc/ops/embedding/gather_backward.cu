#include "cuda/copy_rows.cuh"
#include "cuda/quad.cuh"
#include "ops/embedding/gather_backward.h"
#include "ops/embedding/sorted_lookups.cuh"

namespace fd {
namespace {

// A contiguous matrix as one long row, which stays aligned whatever the width.
struct Zeros {
  AnyVector all;

  FD_SHARED int64_t num_copies() const { return 1; }
  FD_SHARED int64_t row_bytes() const { return all.size * size_of(all.dtype); }
  FD_SHARED RowCopy copy(int64_t) const { return {{}, all}; }
};

struct SumParams : GatherBackwardParams {
  SortedLookups sorted;
};

constexpr int kWarps = 4;
constexpr int kSegment = kWarpSize * kQuad;
// A frequent id is one long chain of additions, whose speed is set by the loads that it overlaps.
constexpr int kTermsInFlight = 8;

// The quad at `col`, summed over the lookups of `row`, which start at `begin` in sorted order.
template <class T, bool kWhole>
__device__ __forceinline__ Quad<T> sum_quad(const SumParams& params, int64_t row, int64_t begin,
                                            int64_t col) {
  const Vector<uint64_t>& keys = params.sorted.keys;
  float sums[kQuad] = {};
  for (int count = kWarpSize; count == kWarpSize; begin += kWarpSize) {
    // Each lane finds where one term is.
    const int64_t mine = begin + lane_idx();
    const uint64_t key = mine < keys.size ? keys[mine] : UINT64_MAX;
    const bool is_term = SortedLookups::row_of(key) == row;
    char* address = is_term ? params.out_grad[SortedLookups::position_of(key)].data : nullptr;
    count = count_bits(__ballot_sync(kAllLanes, is_term));

    for (int first = 0; first < count; first += kTermsInFlight) {
      Quad<T> terms[kTermsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kTermsInFlight; ++i) {
        if (first + i >= count) break;
        AnyVector term = params.out_grad.first;
        term.data = from_lane(first + i, address);
        terms[i] = load_quad<kWhole>(term.as<T>(), col);
      }
      // A sum that starts at +0 is never -0, so the unused terms change nothing.
#pragma unroll
      for (const Quad<T>& term : terms) {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) sums[i] += term[i];
      }
    }
  }
  return {{from_float<T>(sums[0]), from_float<T>(sums[1]), from_float<T>(sums[2]),
           from_float<T>(sums[3])}};
}

// A warp takes one segment of one lookup, and does the work if that is its row's first.
template <class T, bool kWhole>
__global__ void sum_rows_kernel(FD_PARAMS SumParams params) {
  const Matrix<T> out = params.weight_grad.as<T>();
  const int64_t segments = ceil_div(out.cols, kSegment), items = params.lookups.size() * segments;
  for (int64_t item = grid_thread() / kWarpSize; item < items; item += grid_threads() / kWarpSize) {
    const int64_t index = item / segments, row = SortedLookups::row_of(params.sorted.keys[index]);
    if (row == out.rows || !params.sorted.starts_a_row(index)) continue;
    const int64_t col = item % segments * kSegment + lane_idx() * kQuad;
    store_quad<kWhole>(out[row], col, sum_quad<T, kWhole>(params, row, index, col));
  }
}

bool has_whole_quads(const FlatRows& rows) {
  int64_t steps = 0;
  for (int dim = 0; dim < rows.rank; ++dim) steps |= rows.strides[dim];
  const AnyVector& first = rows.first;
  return has_whole_quads(AnyMatrix{first.data, first.dtype, 1, first.size, steps, first.stride});
}

}  // namespace

void run_cuda(const GatherBackwardParams& params, Gpu& gpu) {
  const AnyMatrix& out = params.weight_grad;
  copy_rows(Zeros{{out.data, out.dtype, out.rows * out.cols}}, gpu);
  if (params.lookups.size() == 0) return;

  const SumParams sum{params, sort_lookups(params.lookups, gpu)};
  const int64_t items = params.lookups.size() * ceil_div(out.cols, kSegment);
  const bool whole = has_whole_quads(params.out_grad) && has_whole_quads(out);
  with_float_type(out.dtype, [&]<class T>(T) {
    launch(whole ? sum_rows_kernel<T, true> : sum_rows_kernel<T, false>,
           {blocks_for(items, kWarps, gpu), kWarps * kWarpSize}, gpu, sum);
  });
}

}  // namespace fd
