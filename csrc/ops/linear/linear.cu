// The plain kernel, in which a warp computes one output for a few rows, and reads its weights once
// for all of those. Its lanes take the inputs in turn, and the order of a sum depends on nothing
// but its length.
#include "cuda/quad.cuh"
#include "cuda/reduce.cuh"
#include "ops/linear/linear.cuh"

namespace fd {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize, kRows = 8;
constexpr int kLoadsInFlight = 4, kStep = kWarpSize * kQuad;

template <class X, class Weight, bool kWhole>
__global__ void __launch_bounds__(kThreads, kWhole ? 6 : 3)
    linear_kernel(FD_PARAMS LinearProduct params) {
  const RowTile tile(params.routing, params.out.rows, kRows);
  const int64_t output = int64_t{tile.column} * kWarps + warp_idx();
  if (tile.rows == 0) return;
  auto& rows = shared<X* [kRows]>();
  if (const int row = threadIdx.x; row < tile.rows)
    rows[row] = params.x.as<X>()[tile.x_row(row)].data;
  __syncthreads();
  if (output >= params.out.cols) return;

  const Vector<Weight> weights = params.weights[tile.matrix].template as<Weight>()[output];
  float sums[kRows] = {};
  for (int64_t at = lane_idx() * kQuad; at < weights.size; at += kLoadsInFlight * kStep) {
    Quad<Weight> held[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) held[i] = load_quad<kWhole>(weights, at + i * kStep);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= tile.rows) break;
      const Vector<X> inputs{rows[row], params.x.cols, params.x.col_stride};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const auto x = load_quad<kWhole>(inputs, at + i * kStep);
#pragma unroll
        for (int j = 0; j < kQuad; ++j) sums[row] = fmaf(x[j], held[i][j], sums[row]);
      }
    }
  }
  float own = 0;  // the sum of the row that has this lane's number
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row >= tile.rows) break;
    const float sum = warp_reduce(sums[row], Sum{});
    if (lane_idx() == row) own = sum;
  }
  if (lane_idx() < tile.rows) params.out[tile.out_row(lane_idx())].set_real(output, own);
}

template <class X, class Weight>
void launch_linear(const LinearProduct& product, Gpu& gpu) {
  const bool is_whole = has_whole_quads(product.x) && has_whole_quads(product.weights);
  const int64_t blocks =
      product.routing.tiles(product.out.rows, kRows) * ceil_div(product.out.cols, kWarps);
  launch(is_whole ? linear_kernel<X, Weight, true> : linear_kernel<X, Weight, false>,
         {blocks, kThreads}, gpu, product);
}

}  // namespace

void multiply(const LinearProduct& product, Gpu& gpu) {
  if (suits_tensor_cores(product.x.dtype, product.weights, gpu))
    return multiply_on_tensor_cores(product, gpu);
  with_float_type(product.weights.dtype, [&]<class Weight>(Weight) {
    if (product.x.dtype == DType::kFloat32) return launch_linear<float, Weight>(product, gpu);
    launch_linear<Weight, Weight>(product, gpu);
  });
}

void run_cuda(const LinearParams& params, Gpu& gpu) {
  const AnyMatrix& matrix = params.matrix;
  const AnyArray<3> stack{matrix.data,
                          matrix.dtype,
                          {1, matrix.cols, matrix.rows},
                          {0, matrix.col_stride, matrix.row_stride}};
  multiply({params.x, stack, params.out}, gpu);
}

}  // namespace fd
