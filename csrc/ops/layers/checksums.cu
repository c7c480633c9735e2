// A warp takes a row.
#include "cuda/reduce.cuh"
#include "ops/layers/checksums.h"

namespace fd {
namespace {

constexpr int kThreads = 128;

template <class Bits>
__global__ void __launch_bounds__(kThreads) checksums_kernel(FD_PARAMS ChecksumParams params) {
  const int64_t row = grid_thread() / kWarpSize;
  if (row >= params.x.rows) return;
  const Vector<Bits> bits = params.x.as<Bits>()[row];
  uint64_t sum = 0;
#pragma unroll 8
  for (int64_t col = lane_idx(); col < bits.size; col += kWarpSize)
    sum += checksum_term(bits[col], col);
  sum = warp_reduce(sum, Sum{});
  if (lane_idx() == 0) params.out.set(row, sum);
}

}  // namespace

void run_cuda(const ChecksumParams& params, Gpu& gpu) {
  const bool is_wide = params.x.dtype == DType::kFloat32;
  launch(is_wide ? checksums_kernel<uint32_t> : checksums_kernel<uint16_t>,
         {ceil_div(params.x.rows, kThreads / kWarpSize), kThreads}, gpu, params);
}

}  // namespace fd
