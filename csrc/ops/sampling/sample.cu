#include "cuda/for_each.cuh"
#include "ops/sampling/gpu_launch.cuh"
#include "ops/sampling/gpu_top_k.cuh"
#include "ops/sampling/sample.h"

namespace fd {
namespace {

// The host cannot read a tensor of top_k, so only a number counts.
bool takes_top_k_kernel(const SampleParams& params, const Gpu& gpu) {
  const SampleOptions& options = params.options;
  return options.top_k().values.data == nullptr &&
         suits_top_k_kernel(options.top_k().scalar, params.logits.cols) &&
         params.logits.col_stride == 1 && options.num_edited_ids() == 0 &&
         options.bitmask.cols == 0 && fits_shared_memory(params.shape(), gpu) &&
         !plain_kernels_forced();
}

bool has_dense_rows(const AnyMatrix& logits) {
  const int64_t step = logits.rows > 1 ? logits.row_stride * size_of(logits.dtype) : 0;
  return (reinterpret_cast<uintptr_t>(logits.data) | step) % 16 == 0 &&
         logits.cols % kChunkSize == 0;
}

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

void run_cuda(const SampleParams& params, Gpu& gpu) {
  if (!takes_top_k_kernel(params, gpu)) return launch_rows(params, gpu);
  with_float_type(params.logits.dtype, [&]<class T>(T) {
    launch_rows(
        params, gpu,
        has_dense_rows(params.logits) ? top_k_kernel<T, DenseRun> : top_k_kernel<T, PeeledRun>);
  });
}

void run_cuda(const VerifyParams& given, Gpu& gpu) {
  if (given.ids.rows == 0) return;
  VerifyParams params = given;
  params.starts = {gpu.scratch<int64_t>(params.ids.rows), params.ids.rows};
  launch(find_starts, {1, kWarpSize}, gpu, params);
  launch_rows(params, gpu);
  for_each_item(AcceptDrafts{params}, gpu);
}

}  // namespace fd
