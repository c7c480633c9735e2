#include "cuda/for_each.cuh"
#include "ops/embedding/checked_ids.h"

namespace fd {

template void run_cuda(const Each<CheckedIdsParams>&, Gpu&);

}  // namespace fd
