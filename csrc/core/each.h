// The two kernels that serve every op which touches a few words of each item. An op wraps its
// parameters in one of these, and a .cu file instantiates its `run_cuda` from cuda/for_each.cuh.
// No batch is large enough to repay waking a CPU thread.
#pragma once

#include "cuda/runtime.h"

namespace fd {

// Calls `process(item)` for each of `num_items()`, in any order.
template <class Params>
struct Each {
  Params params;
};

// Also adds up what `process` returns, and passes the sum to `report`.
template <class Params>
struct Summed {
  Params params;
};

template <class Params>
void run_cpu(const Each<Params>& each) {
  for (int64_t item = 0; item < each.params.num_items(); ++item) each.params.process(item);
}

template <class Params>
void run_cpu(const Summed<Params>& summed) {
  int64_t sum = 0;
  for (int64_t item = 0; item < summed.params.num_items(); ++item)
    sum += summed.params.process(item);
  summed.params.report(sum);
}

template <class Params>
void run_cuda(const Each<Params>& each, Gpu& gpu);
template <class Params>
void run_cuda(const Summed<Params>& summed, Gpu& gpu);

}  // namespace fd
