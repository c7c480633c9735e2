#include "cuda/for_each.cuh"
#include "ops/sampling/gpu_launch.cuh"
#include "ops/sampling/nucleus.h"

namespace fd {

void run_cuda(const TruncatedParams& params, Gpu& gpu) { launch_rows(params, gpu); }

void run_cuda(const CandidatesParams& params, Gpu& gpu) { launch_rows(params, gpu); }

template void run_cuda(const Each<CutCandidates>&, Gpu&);

}  // namespace fd
