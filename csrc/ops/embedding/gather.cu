#include "cuda/copy_rows.cuh"
#include "ops/embedding/gather.h"

namespace fd {

void run_cuda(const GatherParams& params, Gpu& gpu) { copy_rows(params, gpu); }

}  // namespace fd
