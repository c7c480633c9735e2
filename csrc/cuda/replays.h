// Fresh random draws in a CUDA graph, which replays the arguments that it captured.
#pragma once

#include "core/views.h"
#include "cuda/runtime.h"

namespace fd {

// Adds a kernel to the graph being captured, and returns where this call's later kernels find their
// seed: `first` at the first replay, and one more at each replay after it.
PerRow<int64_t> seed_of_each_replay(int64_t first, Gpu& gpu);

}  // namespace fd
