#include "cuda/replays.h"

#include <atomic>

#include "cuda/launch.cuh"

namespace fd {
namespace {

// A count must outlive a replay and start at zero, which a graph's own memory does not, and nothing
// can be allocated or cleared during a capture. So captured calls take these in turn. Once all are
// taken, calls share counts: their seeds then skip some numbers, and still never repeat.
constexpr unsigned kNumCounts = 4096;
__device__ unsigned long long replay_counts[kNumCounts];

struct ReplayParams {
  int64_t first;
  unsigned count_index;
  int64_t* seed;
};

__global__ void next_seed_kernel(FD_PARAMS ReplayParams params) {
  if (threadIdx.x > 0) return;
  const uint64_t earlier = atomicAdd(replay_counts + params.count_index, 1ull);
  store(params.seed, static_cast<int64_t>(params.first + earlier));
}

}  // namespace

PerRow<int64_t> seed_of_each_replay(int64_t first, Gpu& gpu) {
  static std::atomic<unsigned> captured_calls;
  int64_t* const seed = gpu.scratch<int64_t>(1);
  launch(next_seed_kernel, {1, kWarpSize}, gpu,
         ReplayParams{first, captured_calls++ % kNumCounts, seed});
  return {{.data = reinterpret_cast<char*>(seed), .dtype = DType::kInt64, .size = 1, .stride = 0}};
}

}  // namespace fd
