// The ops that touch a few words of each row.
#include "cuda/for_each.cuh"
#include "ops/decode/history.h"
#include "ops/decode/stop.h"
#include "ops/decode/update.h"

namespace fd {

template void run_cuda(const Each<HistoryParams>&, Gpu&);
template void run_cuda(const Each<StopParams>&, Gpu&);
template void run_cuda(const Summed<UpdateParams>&, Gpu&);
template void run_cuda(const Summed<PagedUpdateParams>&, Gpu&);

}  // namespace fd
