#include "ops/sampling/gpu_launch.cuh"
#include "ops/sampling/shard.h"

namespace fd {

void run_cuda(const ShardParams& params, Gpu& gpu) { launch_rows(params, gpu); }

}  // namespace fd
