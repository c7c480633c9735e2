// The kernel of every sampler, and its launch policy.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "ops/sampling/gpu_row.cuh"

namespace fd {

inline constexpr int kMostRowThreads = 512;
inline constexpr int kLargestCluster = 8;

template <class Job>
struct RowsLaunch {
  Job job;
  RowsShape shape;
  char* spill;  // the blocks' workspaces, if shared memory cannot hold one
  int64_t workspace_bytes;
};

template <class Job>
__global__ void __launch_bounds__(kMostRowThreads, 1)
    rows_kernel(FD_PARAMS RowsLaunch<Job> launch) {
  char* const memory =
      launch.spill ? launch.spill + blockIdx.x * launch.workspace_bytes : dynamic_shared();
  GpuRow row(Workspace(memory, launch.shape));
  const int64_t step = gridDim.x / cluster_size();
  for (int64_t item = blockIdx.x / cluster_size(); item < launch.shape.rows; item += step) {
    launch.job.process(item, row);
  }
}

// FASTDEPLOY_SAMPLE_LAUNCH=THREADS,CLUSTER overrides the choice, for tuning. No result depends on
// it.
inline LaunchShape choose_rows_launch(const RowsShape& shape, const GpuLimits& limits) {
  constexpr int kIdsPerThread = 32;  // a thread's loads in flight, in a 16-bit dtype
  constexpr int kStaticSharedBytes = sizeof(KeyList) + 2048;
  int threads = 2 * kWarpSize, cluster = 1;
  while (threads < kMostRowThreads && threads * kIdsPerThread < shape.width) threads *= 2;

  // Clusters spread a small batch over idle multiprocessors. Those of eight fit only half a card.
  const auto is_worth = [&](int size) {
    const int room = limits.multiprocessors / (size == kLargestCluster ? 2 : 1);
    return shape.rows * size <= room && size / 2 * threads * kIdsPerThread < shape.width;
  };
  while (cluster < kLargestCluster && is_worth(2 * cluster)) cluster *= 2;

  if (const char* setting = std::getenv("FASTDEPLOY_SAMPLE_LAUNCH")) {
    const bool is_valid = std::sscanf(setting, "%d,%d", &threads, &cluster) == 2 &&
                          count_bits(threads) == 1 && threads >= kWarpSize &&
                          threads <= kMostRowThreads && count_bits(cluster) == 1 &&
                          within(cluster, kLargestCluster + 1);
    if (!is_valid) {
      fail(ErrorKind::kValue,
           "FASTDEPLOY_SAMPLE_LAUNCH must be two powers of two, from 32,1 to 512,8; got ", setting);
    }
  }

  // Spilled workspaces are bounded by the size of the card, and not of the batch.
  const int64_t bytes = Workspace::bytes(shape);
  if (bytes + kStaticSharedBytes > limits.shared_bytes) {
    return {lesser<int64_t>(shape.rows, limits.multiprocessors), threads};
  }
  if (!limits.has_clusters) cluster = 1;
  return {shape.rows * cluster, threads, static_cast<int>(bytes), cluster};
}

template <class Job>
void launch_rows(const Job& job, Gpu& gpu) {
  const RowsShape shape = job.shape();
  if (shape.rows == 0) return;
  const LaunchShape grid = choose_rows_launch(shape, gpu.limits());
  const int64_t bytes = Workspace::bytes(shape);
  char* const spill = grid.shared_bytes == 0 ? gpu.scratch<char>(grid.blocks * bytes) : nullptr;
  launch(rows_kernel<Job>, grid, gpu, RowsLaunch<Job>{job, shape, spill, bytes});
}

}  // namespace fd
