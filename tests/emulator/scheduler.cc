// Runs a grid one cluster at a time, each thread on a fiber.
//
// A random warp runs for a random while, its lanes in a random order, so that some warps get far
// ahead of others and a missing barrier shows in the result.
#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "emulator.h"
#include "fiber.h"

namespace emulator {
namespace {

constexpr unsigned kWarpSize = 32;

struct Barrier {
  unsigned arrived = 0;
  int votes = 0, line = 0;
  int result = 0;
};

struct Warp {
  uint32_t runnable = ~0u;
  unsigned arrived = 0;
  // Two sets, since a lane can reach the next exchange before another has read this one.
  uint64_t values[2][kWarpSize];
  int turn = 0;
};

struct SharedVariable {
  explicit SharedVariable(size_t size) : bytes(new char[size]), size(size) {
    memset(bytes.get(), kPoison, size);
  }
  std::unique_ptr<char[]> bytes;
  size_t size;
};

struct Block {
  unsigned index, running;
  Barrier barrier;
  std::map<const void*, SharedVariable> shared;
  size_t shared_bytes = 0;

  void* variable(const void* key, size_t bytes) {
    const auto [entry, is_new] = shared.try_emplace(key, bytes);
    if (is_new && (shared_bytes += bytes) > static_cast<size_t>(settings.shared_bytes)) {
      trap("a block uses more shared memory than the device has");
    }
    return entry->second.bytes.get();
  }
};

struct Cluster {
  const Launch& launch;
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  Barrier barrier;
  unsigned thread = 0;   // the one running, counted across the blocks
  bool has_met = false;  // until then, a block cannot know that the others have started
  std::string error;

  Block& block() { return blocks[thread / launch.threads]; }
  Warp& warp() { return warps[thread / kWarpSize]; }
};

auto& fibers = *new std::deque<Fiber>;
std::minstd_rand order;
Cluster* cluster = nullptr;

void sleep() {
  cluster->warp().runnable &= ~(1u << cluster->thread % kWarpSize);
  fibers[cluster->thread].suspend();
}

void thread_body() {
  for (;;) {
    cluster->launch.kernel();
    --cluster->block().running;
    sleep();
  }
}

// The last of the `count` threads from `first` on to arrive wakes them all.
int wait_at(Barrier& barrier, unsigned first, unsigned count, bool vote, int line) {
  if (barrier.arrived++ > 0 && barrier.line != line) trap("threads wait at different barriers");
  barrier.line = line;
  barrier.votes += vote;
  if (barrier.arrived == count) {
    barrier = {.result = barrier.votes};
    for (unsigned i = first; i < first + count; i += kWarpSize) {
      cluster->warps[i / kWarpSize].runnable = ~0u;
    }
    fibers[cluster->thread].suspend();
  } else {
    sleep();
  }
  return barrier.result;
}

void run_warp(unsigned warp) {
  const unsigned scramble = order() >> 8, step = order() >> 8 | 1;
  for (unsigned i = 0; i < kWarpSize && cluster->error.empty(); ++i) {
    const unsigned lane = (i * step + scramble) % kWarpSize;
    if (!(cluster->warps[warp].runnable >> lane & 1)) continue;
    cluster->thread = warp * kWarpSize + lane;
    thread_idx = {cluster->thread % cluster->launch.threads};
    block_idx = {cluster->block().index};
    fibers[cluster->thread].resume(thread_body);
  }
}

std::string run_cluster(const Launch& launch, unsigned first_block) {
  Cluster state{launch};
  for (unsigned i = 0; i < launch.cluster; ++i) {
    state.blocks.push_back({first_block + i, launch.threads});
  }
  state.warps.resize(launch.cluster * launch.threads / kWarpSize);
  cluster = &state;

  std::vector<unsigned> runnable;
  while (state.error.empty()) {
    runnable.clear();
    for (unsigned warp = 0; warp < state.warps.size(); ++warp) {
      if (state.warps[warp].runnable) runnable.push_back(warp);
    }
    if (runnable.empty()) break;
    const unsigned warp = runnable[order() % runnable.size()];
    do run_warp(warp);
    while (state.warps[warp].runnable && state.error.empty() && order() % 32 != 0);
  }
  cluster = nullptr;

  if (state.error.empty() && std::ranges::any_of(state.blocks, &Block::running)) {
    return "some threads never reach a barrier or shuffle at which others wait";
  }
  return state.error;
}

}  // namespace

std::string run_grid(const Launch& launch) {
  order.seed(std::mt19937_64(settings.seed++)());
  while (fibers.size() < launch.cluster * launch.threads) fibers.emplace_back();
  block_dim = {launch.threads};
  grid_dim = {launch.blocks};
  cluster_dim = launch.cluster;

  std::vector<unsigned> clusters(launch.blocks / launch.cluster);
  std::iota(clusters.begin(), clusters.end(), 0);
  std::ranges::shuffle(clusters, order);
  for (const unsigned index : clusters) {
    if (std::string error = run_cluster(launch, index * launch.cluster); !error.empty()) {
      for (Fiber& fiber : fibers) fiber.abandon();
      return error;
    }
  }
  return {};
}

bool in_kernel() { return cluster != nullptr; }

void trap(const std::string& reason) {
  cluster->error = reason + " in thread " + std::to_string(thread_idx.x) + " of block " +
                   std::to_string(block_idx.x);
  for (;;) sleep();
}

void maybe_yield() {
  if (order() % 4 == 0) fibers[cluster->thread].suspend();
}

int block_barrier(bool vote, int line) {
  return wait_at(cluster->block().barrier, cluster->thread - thread_idx.x, block_dim.x, vote, line);
}

void cluster_barrier() {
  wait_at(cluster->barrier, 0, cluster_dim * block_dim.x, false, 0);
  cluster->has_met = true;
}

const uint64_t* warp_exchange(uint64_t value) {
  Warp& warp = cluster->warp();
  uint64_t* values = warp.values[warp.turn];
  values[cluster->thread % kWarpSize] = value;
  if (++warp.arrived < kWarpSize) {
    sleep();
  } else {
    warp.arrived = 0;
    warp.turn ^= 1;
    warp.runnable = ~0u;
  }
  return values;
}

void* static_shared(const void* key, size_t bytes) { return cluster->block().variable(key, bytes); }

void* dynamic_shared() { return static_shared(nullptr, cluster->launch.shared_bytes); }

void* map_shared(unsigned rank, const void* variable) {
  if (rank >= cluster_dim) trap("access to a block outside the cluster");
  Block& other = cluster->blocks[rank];
  if (&other != &cluster->block() && !cluster->has_met) {
    trap("access to the shared memory of a block that may not have started");
  }
  if (other.running == 0) trap("access to the shared memory of a block that has exited");
  for (const auto& [key, own] : cluster->block().shared) {
    const auto offset =
        reinterpret_cast<uintptr_t>(variable) - reinterpret_cast<uintptr_t>(own.bytes.get());
    if (offset < own.size) return static_cast<char*>(other.variable(key, own.size)) + offset;
  }
  trap("mapping an address that is not in shared memory");
}

}  // namespace emulator
