// The kernel of every sampler, and its launch policy.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <optional>

#include "cuda/settings.h"
#include "ops/sampling/gpu_row.cuh"

namespace fd {

template <class Job>
struct RowsLaunch {
  Job job;
  RowsShape shape;
  bool may_peel;
  int64_t first_row;
  char* spill;  // the blocks' workspaces, if shared memory cannot hold one
};

// Two blocks share a multiprocessor, so that one row's scan hides the barriers of another.
template <class Job>
__global__ void __launch_bounds__(kMostRowThreads, 2)
    rows_kernel(FD_PARAMS RowsLaunch<Job> launch) {
  GpuRow row(launch.shape, launch.spill, launch.may_peel);
  launch.job.process(launch.first_row + cluster_idx(), row);
}

struct RowThreads {
  int threads, cluster;
};

// As many as one row can keep busy.
inline RowThreads threads_for_row(int64_t width) {
  constexpr int kIdsPerThread = 32;
  int threads = 2 * kWarpSize, cluster = 1;
  while (threads < kMostRowThreads && threads * kIdsPerThread < width) threads *= 2;
  while (cluster < kLargestCluster && cluster * threads * kIdsPerThread < width) cluster *= 2;
  return {threads, cluster};
}

// FASTDEPLOY_SAMPLE_LAUNCH=THREADS,CLUSTER, for tuning. No result depends on it.
inline std::optional<RowThreads> threads_from_environment() {
  const char* setting = std::getenv("FASTDEPLOY_SAMPLE_LAUNCH");
  if (setting == nullptr) return {};
  int threads, cluster;
  const bool is_valid = std::sscanf(setting, "%d,%d", &threads, &cluster) == 2 &&
                        count_bits(threads) == 1 && threads >= kWarpSize &&
                        threads <= kMostRowThreads && count_bits(cluster) == 1 &&
                        within(cluster, kLargestCluster + 1);
  if (!is_valid) {
    fail(ErrorKind::kValue,
         "FASTDEPLOY_SAMPLE_LAUNCH must be two powers of two, from 32,1 to 512,8; got ", setting);
  }
  return RowThreads{threads, cluster};
}

inline bool fits_shared_memory(const RowsShape& shape, const Gpu& gpu) {
  return Workspace::bytes(shape) + kStaticRowBytes <= gpu.limits().shared_bytes;
}

template <class Job>
void launch_rows(const Job& job, Gpu& gpu, void (*kernel)(RowsLaunch<Job>) = rows_kernel<Job>) {
  const RowsShape shape = job.shape();
  if (shape.rows == 0) return;
  const GpuLimits limits = gpu.limits();
  const auto forced = threads_from_environment();
  const auto [threads, cluster] = forced.value_or(threads_for_row(shape.width));
  const bool may_peel = !plain_kernels_forced();
  const int64_t bytes = Workspace::bytes(shape);

  if (fits_shared_memory(shape, gpu)) {
    unlock_shared_memory(kernel, gpu);
    const LaunchShape alone{shape.rows, threads, static_cast<int>(bytes)};
    const LaunchShape grid =
        forced && limits.has_clusters
            ? LaunchShape{shape.rows * cluster, threads, alone.shared_bytes, cluster}
            : spread_over_clusters(kernel, alone, cluster, gpu);
    return launch(kernel, grid, gpu, RowsLaunch<Job>{job, shape, may_peel});
  }

  // Workspaces spill to global memory, of which a huge batch takes a bounded amount by turns.
  constexpr int64_t kSpillBytes = 32 << 20;
  const int64_t turn =
      lesser(shape.rows, greater<int64_t>(kSpillBytes / bytes, limits.multiprocessors));
  char* const spill = gpu.scratch<char>(turn * bytes);
  for (int64_t first = 0; first < shape.rows; first += turn) {
    launch(kernel, {lesser(turn, shape.rows - first), threads}, gpu,
           RowsLaunch<Job>{job, shape, may_peel, first, spill});
  }
}

}  // namespace fd
