// The emulated GPU, as the stand-in CUDA headers and the Python module see it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

// Huge as a float of any width and as an index, so that an unwritten value never passes for right.
inline constexpr int kPoison = 0x7b;

struct Settings {
  int multiprocessors = 132;
  int shared_bytes = 227 << 10;
  bool has_clusters = true;
  bool is_capturing = false;
  uint64_t seed = 0;  // of the order in which threads run
};

struct Counts {
  int64_t launches = 0, syncs = 0, loaded_bytes = 0, stored_bytes = 0;
  int64_t blocks = 0;  // in the widest launch
};

inline Settings settings;
inline Counts counts;

// Device memory.
void* allocate(size_t bytes);
void release(void* memory);
bool is_device_memory(const void* address, size_t bytes);
void check_access(const void* address, size_t bytes, size_t alignment, bool is_store);

struct Launch {
  unsigned blocks, threads, cluster;
  size_t shared_bytes;
  std::function<void()> kernel;
};

// Runs a whole grid, and returns what went wrong or an empty string.
std::string run_grid(const Launch& launch);

// Within a kernel.
struct Index {
  unsigned x;
};
inline Index thread_idx, block_idx, block_dim, grid_dim;
inline unsigned cluster_dim;

bool in_kernel();
[[noreturn]] void trap(const std::string& reason);
void maybe_yield();
// Returns how many threads voted true. `line` tells the barriers of a kernel apart.
int block_barrier(bool vote, int line);
void cluster_barrier();
// Returns the value that each lane of the warp brought.
const uint64_t* warp_exchange(uint64_t value);
void* static_shared(const void* key, size_t bytes);
void* dynamic_shared();
void* map_shared(unsigned rank, const void* variable);

}  // namespace emulator
