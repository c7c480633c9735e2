#include "ops/sampling/gpu_launch.cuh"
#include "ops/sampling/logprobs.h"

namespace fd {

void run_cuda(const LogprobsParams& params, Gpu& gpu) { launch_rows(params, gpu); }

}  // namespace fd
