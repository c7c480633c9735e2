// The CUDA kernel of any op whose items are independent and small: a thread an item.
#pragma once

#include "core/each.h"
#include "cuda/reduce.cuh"

namespace fd {

template <class Params>
__global__ void for_each_kernel(FD_PARAMS Params params) {
  wait_for_kernel_before();
  for (int64_t item = grid_thread(); item < params.num_items(); item += grid_threads()) {
    params.process(item);
  }
}

template <class Params>
void for_each_item(const Params& params, const Gpu& gpu) {
  constexpr int kThreads = 128;
  launch_early(for_each_kernel<Params>, {blocks_for(params.num_items(), kThreads, gpu), kThreads},
               gpu, params);
}

template <class Params>
void run_cuda(const Each<Params>& each, Gpu& gpu) {
  for_each_item(each.params, gpu);
}

// One block, which loops over any batch: the sum then needs no zeroed memory or second launch.
template <class Params>
__global__ void sum_kernel(FD_PARAMS Params params) {
  int64_t sum = 0;
  for (int64_t item = threadIdx.x; item < params.num_items(); item += blockDim.x)
    sum += params.process(item);
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) params.report(sum);
}

template <class Params>
void run_cuda(const Summed<Params>& summed, Gpu& gpu) {
  constexpr int kThreads = 256;
  launch(sum_kernel<Params>, {1, kThreads}, gpu, summed.params);
}

}  // namespace fd
