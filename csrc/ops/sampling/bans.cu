#include "cuda/for_each.cuh"
#include "ops/sampling/bans.h"

namespace fd {

template void run_cuda(const Each<BansParams>&, Gpu&);

}  // namespace fd
