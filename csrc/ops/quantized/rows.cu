#include "cuda/for_each.cuh"
#include "ops/quantized/lookup.h"

namespace fd {

template void run_cuda(const Each<QuantizedRowsParams>&, Gpu&);

}  // namespace fd
