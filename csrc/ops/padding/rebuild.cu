#include "cuda/copy_rows.cuh"
#include "ops/padding/rebuild.h"

namespace fd {

void run_cuda(const RebuildParams& params, Gpu& gpu) { copy_rows(params, gpu); }

}  // namespace fd
