#include "cuda/for_each.cuh"
#include "ops/layers/decay_rates.h"
#include "ops/layers/rotary.h"

namespace fd {

template void run_cuda(const Each<DecayRatesParams>&, Gpu&);
template void run_cuda(const Each<RotaryParams>&, Gpu&);

}  // namespace fd
