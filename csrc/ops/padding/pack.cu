#include "cuda/for_each.cuh"
#include "ops/padding/pack.h"

namespace fd {

void run_cuda(const PackParams& params, Gpu& gpu) { for_each_item(params, gpu); }

}  // namespace fd
