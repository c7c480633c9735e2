// A warp takes a head. Each lane reads its own elements again, from the cache.
#include "cuda/reduce.cuh"
#include "ops/layers/norm_heads.h"

namespace fd {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) norm_heads_kernel(FD_PARAMS NormHeadsParams params) {
  const int64_t index = grid_thread() / kWarpSize;
  if (index >= params.num_heads()) return;
  const AnyVector head = params.head(index);
  float squares = 0;
  for (int64_t at = lane_idx(); at < head.size; at += kWarpSize) {
    const float value = head.real(at);
    squares = fmaf(value, value, squares);
  }
  const float scale = 1 / sqrtf(warp_reduce(squares, Sum{}) / head.size + params.eps);
  for (int64_t at = lane_idx(); at < head.size; at += kWarpSize) {
    head.set_real(at, head.real(at) * scale * (params.weight.real(at) + params.weight_offset));
  }
}

}  // namespace

void run_cuda(const NormHeadsParams& params, Gpu& gpu) {
  launch(norm_heads_kernel, {ceil_div(params.num_heads(), kThreads / kWarpSize), kThreads}, gpu,
         params);
}

}  // namespace fd
