// The CUDA kernel of any op whose items are independent and small: a thread an item.
#pragma once

#include "cuda/launch.cuh"

namespace fd {

template <class Params>
__global__ void for_each_kernel(FD_PARAMS Params params) {
  for (int64_t item = grid_thread(); item < params.num_items(); item += grid_threads()) {
    params.process(item);
  }
}

template <class Params>
void for_each_item(const Params& params, const Gpu& gpu) {
  constexpr int kThreads = 128;
  launch(for_each_kernel<Params>, {blocks_for(params.num_items(), kThreads, gpu), kThreads}, gpu,
         params);
}

}  // namespace fd
