#include "cuda/quad.cuh"
#include "cuda/reduce.cuh"
#include "ops/embedding/renorm.h"
#include "ops/embedding/sorted_lookups.cuh"

namespace fd {
namespace {

constexpr int kWarps = 4;
constexpr int kQuadsInFlight = 4;

// A row that one warp works on.
template <class T, bool kWhole>
struct Row {
  Vector<T> elements;

  // Calls `body(col, quad)` on this lane's quads, having first loaded several.
  template <class Body>
  __device__ __forceinline__ void for_each_quad(Body body) const {
    constexpr int kStep = kWarpSize * kQuad;
    for (int64_t col = lane_idx() * kQuad; col < elements.size; col += kQuadsInFlight * kStep) {
      Quad<T> quads[kQuadsInFlight];
#pragma unroll
      for (int i = 0; i < kQuadsInFlight; ++i) {
        quads[i] = load_quad<kWhole>(elements, col + i * kStep);
      }
#pragma unroll
      for (int i = 0; i < kQuadsInFlight; ++i) body(col + i * kStep, quads[i]);
    }
  }

  template <class Combine, class Term>
  __device__ __forceinline__ float reduce(Combine combine, Term term) const {
    float result = Combine::kStart;
    for_each_quad([&](int64_t col, const Quad<T>& quad) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (col + i < elements.size) result = combine(result, term(fabsf(quad[i])));
      }
    });
    return warp_reduce(result, combine);
  }

  __device__ __forceinline__ void scale(float factor) const {
    for_each_quad([&](int64_t col, Quad<T> quad) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) quad.values[i] = from_float<T>(quad[i] * factor);
      store_quad<kWhole>(elements, col, quad);
    });
  }
};

template <class T, bool kWhole>
__global__ void norms_kernel(FD_PARAMS NormsParams params) {
  const Matrix<T> weight = params.weight.as<T>();
  for (int64_t position = grid_thread() / kWarpSize; position < params.lookups.size();
       position += grid_threads() / kWarpSize) {
    const int64_t row = params.lookups.row_at(position);
    const float norm =
        row < weight.rows ? norm_of(Row<T, kWhole>{weight[row]}, params.norm_type) : 0;
    if (lane_idx() == 0) params.norms.set(position, norm);
  }
}

struct SortedRenormParams : RenormParams {
  SortedLookups sorted;
};

// A warp takes a lookup, and does the work if that is its row's first.
template <class T, bool kWhole>
__global__ void renorm_kernel(FD_PARAMS SortedRenormParams params) {
  const Matrix<T> weight = params.weight.as<T>();
  for (int64_t index = grid_thread() / kWarpSize; index < params.lookups.size();
       index += grid_threads() / kWarpSize) {
    const uint64_t key = params.sorted.keys[index];
    if (SortedLookups::row_of(key) == weight.rows || !params.sorted.starts_a_row(index)) continue;
    const Row<T, kWhole> row{weight[SortedLookups::row_of(key)]};
    const float norm = params.norms.data ? params.norms[SortedLookups::position_of(key)]
                                         : norm_of(row, params.norm_type);
    if (params.is_too_long(norm)) row.scale(params.scale_for(norm));
  }
}

LaunchShape warp_per_lookup(const Lookups& lookups, const Gpu& gpu) {
  return {blocks_for(lookups.size(), kWarps, gpu), kWarps * kWarpSize};
}

}  // namespace

void run_cuda(const NormsParams& params, Gpu& gpu) {
  with_float_type(params.weight.dtype, [&]<class T>(T) {
    launch(has_whole_quads(params.weight) ? norms_kernel<T, true> : norms_kernel<T, false>,
           warp_per_lookup(params.lookups, gpu), gpu, params);
  });
}

void run_cuda(const RenormParams& params, Gpu& gpu) {
  const SortedRenormParams sorted{params, sort_lookups(params.lookups, gpu)};
  with_float_type(params.weight.dtype, [&]<class T>(T) {
    launch(has_whole_quads(params.weight) ? renorm_kernel<T, true> : renorm_kernel<T, false>,
           warp_per_lookup(params.lookups, gpu), gpu, sorted);
  });
}

}  // namespace fd
