#include "cuda/for_each.cuh"
#include "ops/sampling/gpu_launch.cuh"
#include "ops/sampling/sample.h"

namespace fd {
namespace {

// One warp sums the lengths.
__global__ void find_starts(FD_PARAMS VerifyParams params) {
  int64_t total = 0;
  for (int64_t first = 0; first < params.ids.rows; first += kWarpSize) {
    const int64_t sequence = first + lane_idx();
    const int64_t length = sequence < params.ids.rows ? params.length(sequence) : 0;
    const int64_t end = total + warp_running_sum(length);
    if (sequence < params.ids.rows) params.set_start(sequence, end - length);
    total = from_lane(kWarpSize - 1, end);
  }
}

struct AcceptDrafts {
  VerifyParams params;

  FD_SHARED int64_t num_items() const { return params.ids.rows; }

  FD_SHARED void process(int64_t sequence) const {
    int64_t step = 0;
    while (params.accepts(sequence, step)) ++step;
    params.finish(sequence, step);
  }
};

}  // namespace

void run_cuda(const SampleParams& params, Gpu& gpu) { launch_rows(params, gpu); }

void run_cuda(const VerifyParams& given, Gpu& gpu) {
  if (given.ids.rows == 0) return;
  VerifyParams params = given;
  params.starts = {gpu.scratch<int64_t>(params.ids.rows), params.ids.rows};
  launch(find_starts, {1, kWarpSize}, gpu, params);
  launch_rows(params, gpu);
  for_each_item(AcceptDrafts{params}, gpu);
}

}  // namespace fd
