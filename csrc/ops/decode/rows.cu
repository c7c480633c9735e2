// The ops that touch a few words of each row.
#include "cuda/for_each.cuh"
#include "cuda/reduce.cuh"
#include "ops/decode/history.h"
#include "ops/decode/stop.h"
#include "ops/decode/update.h"

namespace fd {
namespace {

// One block, which loops over any batch: the count then needs no zeroed memory or second launch.
__global__ void update_kernel(FD_PARAMS UpdateParams params) {
  int64_t done = 0;
  for (int64_t row = threadIdx.x; row < params.this_time.size; row += blockDim.x) {
    done += params.advance(row);
  }
  done = block_reduce(done, Sum{});
  if (threadIdx.x == 0) params.report(done);
}

}  // namespace

void run_cuda(const HistoryParams& params, Gpu& gpu) { for_each_item(params, gpu); }

void run_cuda(const StopParams& params, Gpu& gpu) { for_each_item(params, gpu); }

void run_cuda(const UpdateParams& params, Gpu& gpu) {
  constexpr int kThreads = 256;
  launch(update_kernel, {1, kThreads}, gpu, params);
}

}  // namespace fd
