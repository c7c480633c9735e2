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
#include <utility>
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
  uint32_t have_waited = 0;  // for the kernel before
  unsigned arrived = 0;
  // Two sets, since a lane can reach the next exchange before another has read this one.
  uint64_t values[2][kWarpSize];
  int turn = 0;
  void (*instruction)(void* const*) = nullptr;  // at which lanes wait; null for an exchange
  void* operands[kWarpSize];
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
  int64_t barriers_passed = 0;
  std::map<const void*, SharedVariable> shared;
  std::vector<AsyncCopies> copies;  // of each thread, once any makes one

  void* variable(const void* key, size_t bytes) {
    return shared.try_emplace(key, bytes).first->second.bytes.get();
  }
};

// The cluster's barrier, at which a thread arrives first and waits later.
struct SplitBarrier {
  struct Visits {
    int arrivals = 0, waits = 0;
  };
  std::vector<Visits> of_thread;
  unsigned arrived = 0;
  int completed = 0;
  std::vector<unsigned> waiting;
};

struct Cluster {
  const Launch& launch;
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  SplitBarrier barrier;
  unsigned thread = 0;  // the one running, counted across the blocks
  std::string error;

  Block& block() { return blocks[thread / launch.threads]; }
  Warp& warp() { return warps[thread / kWarpSize]; }
  SplitBarrier::Visits& visits() { return barrier.of_thread[thread]; }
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
    cluster->launch.body();
    // The kernel after this one could then start before the one before it has ended.
    if (kernel_before_may_run()) trap("no wait for the kernel before");
    --cluster->block().running;
    sleep();
  }
}

// Returns whether this lane is the last to arrive. The others sleep until it has.
bool meet_warp(Warp& warp, void (*instruction)(void* const*)) {
  if (warp.arrived > 0 && warp.instruction != instruction) {
    trap("lanes wait at different instructions");
  }
  warp.instruction = instruction;
  if (++warp.arrived < kWarpSize) {
    sleep();
    return false;
  }
  warp.arrived = 0;
  warp.runnable = ~0u;
  return true;
}

void count_barrier() {
  if (thread_idx.x == 0)
    counts.barriers = std::max(counts.barriers, ++cluster->block().barriers_passed);
}

void add_static_shared(const Launch& launch, size_t bytes) {
  const int total = launch.kernel.static_bytes += static_cast<int>(bytes);
  if (total > Kernel::kSharedBytesWithoutOptIn) trap("more than 48 KB of static shared memory");
  const int room =
      std::min(launch.kernel.dynamic_limit(), kCards[launch.stream.device].shared_bytes - total);
  if (static_cast<int>(launch.shared_bytes) > room) {
    trap("no room for both the static and the dynamic shared memory");
  }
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
  state.barrier.of_thread.resize(launch.cluster * launch.threads);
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

const Launch* running_launch() { return cluster ? &cluster->launch : nullptr; }

void trap(const std::string& reason) {
  cluster->error = reason + " in thread " + std::to_string(thread_idx.x) + " of block " +
                   std::to_string(block_idx.x);
  for (;;) sleep();
}

void maybe_yield() {
  if (order() % 4 == 0) fibers[cluster->thread].suspend();
}

void wait_for_kernel_before() { cluster->warp().have_waited |= 1u << cluster->thread % kWarpSize; }

bool kernel_before_may_run() {
  return cluster->launch.starts_early &&
         !(cluster->warp().have_waited >> cluster->thread % kWarpSize & 1);
}

// The last thread to arrive wakes them all.
int block_barrier(bool vote, int line) {
  count_barrier();
  Barrier& barrier = cluster->block().barrier;
  if (barrier.arrived++ > 0 && barrier.line != line) trap("threads wait at different barriers");
  barrier.line = line;
  barrier.votes += vote;
  if (barrier.arrived == block_dim.x) {
    barrier = {.result = barrier.votes};
    const unsigned first = (cluster->thread - thread_idx.x) / kWarpSize;
    for (unsigned i = 0; i < block_dim.x / kWarpSize; ++i) cluster->warps[first + i].runnable = ~0u;
    fibers[cluster->thread].suspend();
  } else {
    sleep();
  }
  return barrier.result;
}

void cluster_arrive() {
  if (cluster->visits().arrivals++ > cluster->visits().waits) trap("two arrivals with no wait");
  SplitBarrier& barrier = cluster->barrier;
  if (++barrier.arrived < barrier.of_thread.size()) return;
  barrier.arrived = 0;
  ++barrier.completed;
  for (const unsigned thread : std::exchange(barrier.waiting, {})) {
    cluster->warps[thread / kWarpSize].runnable |= 1u << thread % kWarpSize;
  }
}

void cluster_wait() {
  count_barrier();
  if (++cluster->visits().waits > cluster->visits().arrivals) trap("a wait with no arrival");
  if (cluster->visits().waits <= cluster->barrier.completed) return maybe_yield();
  cluster->barrier.waiting.push_back(cluster->thread);
  sleep();
}

const uint64_t* warp_exchange(uint64_t value) {
  Warp& warp = cluster->warp();
  uint64_t* values = warp.values[warp.turn];
  values[cluster->thread % kWarpSize] = value;
  if (meet_warp(warp, nullptr)) warp.turn ^= 1;
  return values;
}

void warp_instruction(void (*instruction)(void* const*), void* operands) {
  Warp& warp = cluster->warp();
  warp.operands[cluster->thread % kWarpSize] = operands;
  if (meet_warp(warp, instruction)) instruction(warp.operands);
}

bool is_shared(const void* address, size_t bytes) {
  for (const auto& [key, own] : cluster->block().shared) {
    const auto offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(own.bytes.get());
    if (offset < own.size) return bytes <= own.size - offset;
  }
  return false;
}

AsyncCopies& async_copies(unsigned thread) {
  std::vector<AsyncCopies>& copies = cluster->block().copies;
  if (copies.empty()) copies.resize(block_dim.x);
  return copies[thread];
}

void* static_shared(const void* key, size_t bytes) {
  Block& block = cluster->block();
  if (const auto found = block.shared.find(key); found != block.shared.end()) {
    return found->second.bytes.get();
  }
  if (cluster->launch.kernel.variables.insert(key).second)
    add_static_shared(cluster->launch, bytes);
  return block.variable(key, bytes);
}

void* dynamic_shared() { return cluster->block().variable(nullptr, cluster->launch.shared_bytes); }

void* map_shared(unsigned rank, const void* variable) {
  if (rank >= cluster_dim) trap("access to a block outside the cluster");
  Block& other = cluster->blocks[rank];
  if (&other != &cluster->block() && cluster->visits().waits == 0) {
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
