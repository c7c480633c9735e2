// The ops of a speculative step that touch a few words of each row.
#include "cuda/for_each.cuh"
#include "ops/speculation/outputs.h"
#include "ops/speculation/spread.h"
#include "ops/speculation/step.h"

namespace fd {

void run_cuda(const OutputOffsetsParams& params, Gpu& gpu) { for_each_item(params, gpu); }

template void run_cuda(const Each<OutputLengthsParams>&, Gpu&);
template void run_cuda(const Each<SpreadParams>&, Gpu&);
template void run_cuda(const Each<AdvanceSeedsParams>&, Gpu&);
template void run_cuda(const Each<AcceptParams>&, Gpu&);
template void run_cuda(const Each<AcceptedStopParams>&, Gpu&);
template void run_cuda(const Summed<RecordParams>&, Gpu&);

}  // namespace fd
