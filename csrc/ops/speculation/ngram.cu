// Two launches: a cluster for each row finds its match, then one block shares out the budget.
#include "cuda/reduce.cuh"
#include "ops/speculation/ngram.h"

namespace fd {
namespace {

constexpr int kThreads = 256;

struct NgramLaunch : NgramParams {
  Match* matches;
};

__device__ __forceinline__ void improve(Match& best, const Search& search,
                                        Vector<const int64_t> source, int64_t origin) {
  constexpr int kInFlight = 4;
  const int threads = cluster_size() * kThreads;
  const int64_t ends = source.size - 1;  // a match needs a successor
  if (ends <= 0) return;
  const int64_t newest = search.recent(0);
  for (int64_t first = cluster_rank() * kThreads + threadIdx.x;
       first < ends && best.length < search.longest; first += kInFlight * threads) {
    unsigned candidates = 0;
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int64_t end = first + k * threads;
      candidates |= unsigned{end < ends && source[end] == newest} << k;
    }
    for (; candidates != 0; candidates &= candidates - 1) {
      const int64_t end = first + lowest_bit(candidates) * threads;
      const int64_t length = search.match_length(source, end);
      if (length > best.length) best = {length, origin + end};
    }
  }
}

__global__ void __launch_bounds__(kThreads) search_kernel(FD_PARAMS NgramLaunch params) {
  const int64_t row = cluster_idx();
  const Search search = params.search(row);
  Match best{};
  if (search.longest > 0) {
    improve(best, search, search.prompt, 0);
    improve(best, search, search.history, search.prompt.size);
    best = cluster_reduce(best, Max{});
  }
  if (cluster_rank() == 0 && threadIdx.x == 0) store(params.matches + row, best);
}

// The sum over the block's earlier threads, and over all of them.
struct Sums {
  int64_t earlier, all;
};

__device__ __forceinline__ Sums block_sums(int64_t value) {
  struct Totals {
    int64_t of_warp[kThreads / kWarpSize];
  };
  Totals& totals = shared<Totals>();
  const int64_t running = warp_running_sum(value);
  __syncthreads();  // the previous totals have been read
  if (lane_idx() == kWarpSize - 1) totals.of_warp[warp_idx()] = running;
  __syncthreads();
  Sums sums{running - value, 0};
  for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
    if (warp < warp_idx()) sums.earlier += totals.of_warp[warp];
    sums.all += totals.of_warp[warp];
  }
  return sums;
}

__global__ void __launch_bounds__(kThreads) commit_kernel(FD_PARAMS NgramLaunch params) {
  const int64_t batch = params.this_time.size;
  int64_t active = 0;
  for (int64_t row = threadIdx.x; row < batch; row += kThreads) active += params.is_active(row);
  int64_t room = params.budget - block_sums(active).all;

  for (int64_t first = 0; first < batch; first += kThreads) {
    const int64_t row = first + threadIdx.x;
    Vector<const int64_t> drafts;
    if (row < batch) drafts = params.search(row).drafts(load(params.matches + row));
    const Sums demands = block_sums(row < batch ? params.demand(row, drafts) : 0);
    if (row < batch) params.commit(row, drafts, room - demands.earlier);
    room -= demands.all;
  }
}

}  // namespace

void run_cuda(const NgramParams& params, Gpu& gpu) {
  // Split a row only while its buffers are long and the card has idle multiprocessors.
  constexpr int64_t kIdsWorthABlock = 4096;
  const int64_t batch = params.this_time.size,
                ids = params.input_ids.cols + params.pre_ids.ids.cols;
  int cluster = 1;
  while (cluster < kLargestCluster && cluster * kIdsWorthABlock < ids) cluster *= 2;
  const NgramLaunch with_scratch{params, gpu.scratch<Match>(batch)};
  launch(search_kernel, spread_over_clusters(search_kernel, {batch, kThreads}, cluster, gpu), gpu,
         with_scratch);
  launch(commit_kernel, {1, kThreads}, gpu, with_scratch);
}

}  // namespace fd
