#include "cuda/for_each.cuh"
#include "ops/padding/pack.h"

namespace fd {
namespace {

// One warp.
__global__ void starts_kernel(FD_PARAMS StartsParams params) {
  int64_t total = 0;
  for (int64_t row = lane_idx(); row - lane_idx() < params.starts.size; row += kWarpSize) {
    const int64_t length = params.length(row), end = total + warp_running_sum(length);
    if (row < params.starts.size) params.write(row, end - length);
    total = from_lane(kWarpSize - 1, end);
  }
}

}  // namespace

void run_cuda(const StartsParams& params, Gpu& gpu) {
  launch(starts_kernel, {1, kWarpSize}, gpu, params);
}

template void run_cuda(const Each<HoldersParams>&, Gpu&);

void run_cuda(const PackParams& params, Gpu& gpu) { for_each_item(params, gpu); }

}  // namespace fd
