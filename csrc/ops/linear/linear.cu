// The plain kernel, in which a warp computes one output for a few rows.
#include "ops/linear/linear.cuh"
#include "ops/linear/warp_product.cuh"

namespace fd {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize;

template <class X, class Weight, bool kWhole>
__global__ void __launch_bounds__(kThreads) linear_kernel(FD_PARAMS LinearLaunch params) {
  // Neighbouring blocks take the same outputs, and so find their weights in the cache.
  const unsigned tiles = ceil_div(params.x.rows, kWarpProductRows);
  const int64_t first_row = int64_t{blockIdx.x % tiles} * kWarpProductRows;
  const int64_t output = int64_t{blockIdx.x / tiles} * kWarps + warp_idx();
  if (output >= params.out.cols) return;
  const int rows = lesser<int64_t>(params.x.rows - first_row, kWarpProductRows);
  multiply_rows<kWhole>(
      params.by_output.as<Weight>()[output], rows,
      [&](int row) { return params.x.as<X>()[first_row + row]; },
      [&](int row, float sum) {
        params.out.as<X>()[first_row + row].set(output, from_float<X>(sum));
      });
}

template <class X, class Weight>
void launch_linear(const LinearLaunch& plan, Gpu& gpu) {
  const bool is_whole = has_whole_quads(plan.x) && has_whole_quads(plan.by_output);
  const int64_t blocks = ceil_div(plan.x.rows, kWarpProductRows) * ceil_div(plan.out.cols, kWarps);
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
