// The plain kernel. A warp computes one output for a few rows, so the weights are read once for all
// of those. Its lanes take the inputs in turn, and the order of a sum depends on nothing but its
// length.
#include "cuda/quad.cuh"
#include "cuda/reduce.cuh"
#include "ops/linear/linear.cuh"

namespace fd {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize;
constexpr int kRows = 8, kLoadsInFlight = 4;

template <class X, class Weight, bool kWhole>
__global__ void __launch_bounds__(kThreads) linear_kernel(FD_PARAMS LinearLaunch params) {
  // Neighbouring blocks take the same outputs, and so find their weights in the cache.
  const unsigned tiles = ceil_div(params.x.rows, kRows);
  const int64_t first_row = int64_t{blockIdx.x % tiles} * kRows;
  const int64_t output = int64_t{blockIdx.x / tiles} * kWarps + warp_idx();
  if (output >= params.out.cols) return;
  const int rows = lesser<int64_t>(params.x.rows - first_row, kRows);
  const Vector<Weight> weights = params.by_output.as<Weight>()[output];

  constexpr int kStep = kWarpSize * kQuad;
  float sums[kRows] = {};
  for (int64_t at = lane_idx() * kQuad; at < weights.size; at += kLoadsInFlight * kStep) {
    Quad<Weight> held[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) held[i] = load_quad<kWhole>(weights, at + i * kStep);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= rows) break;
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const Quad<X> x = load_quad<kWhole>(params.x.as<X>()[first_row + row], at + i * kStep);
#pragma unroll
        for (int j = 0; j < kQuad; ++j) sums[row] = fmaf(x[j], held[i][j], sums[row]);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row >= rows) break;
    const float sum = warp_reduce(sums[row], Sum{});
    if (lane_idx() == 0) params.out.as<X>()[first_row + row].set(output, from_float<X>(sum));
  }
}

template <class X, class Weight>
void launch_linear(const LinearLaunch& plan, Gpu& gpu) {
  const bool is_whole = has_whole_quads(plan.x) && has_whole_quads(plan.by_output);
  const int64_t blocks = ceil_div(plan.x.rows, kRows) * ceil_div(plan.out.cols, kWarps);
  launch(is_whole ? linear_kernel<X, Weight, true> : linear_kernel<X, Weight, false>,
         {blocks, kThreads}, gpu, plan);
}

}  // namespace

void run_cuda(const LinearParams& params, Gpu& gpu) {
  const AnyMatrix& matrix = params.matrix;
  const LinearLaunch plan{
      params.x,
      {matrix.data, matrix.dtype, matrix.cols, matrix.rows, matrix.col_stride, matrix.row_stride},
      params.out};
  if (multiply_on_tensor_cores(plan, gpu)) return;
  with_float_type(matrix.dtype, [&]<class Weight>(Weight) {
    if (params.x.dtype == DType::kFloat32) return launch_linear<float, Weight>(plan, gpu);
    launch_linear<Weight, Weight>(plan, gpu);
  });
}

}  // namespace fd
