#include "cuda/for_each.cuh"
#include "ops/speculation/outputs.h"

namespace fd {

void run_cuda(const OutputLengthsParams& params, Gpu& gpu) { for_each_item(params, gpu); }

void run_cuda(const OutputOffsetsParams& params, Gpu& gpu) { for_each_item(params, gpu); }

}  // namespace fd
