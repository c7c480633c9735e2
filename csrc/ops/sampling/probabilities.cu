#include "ops/sampling/gpu_launch.cuh"
#include "ops/sampling/probabilities.h"

namespace fd {

void run_cuda(const RejectionParams& params, Gpu& gpu) { launch_rows(params, gpu); }

void run_cuda(const FilterParams& params, Gpu& gpu) { launch_rows(params, gpu); }

}  // namespace fd
