// The emulated GPU, as the stand-in CUDA headers and the Python module see it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace emulator {

// Huge as a float of any width and as an index, so that an unwritten value never passes for right.
inline constexpr int kPoison = 0x7b;

struct Card {
  int multiprocessors, shared_bytes;
  bool has_clusters;
};

// An H100, and a card without clusters that is small enough for grids to loop and tables to spill.
inline constexpr Card kCards[] = {{132, 227 << 10, true}, {1, 48 << 10, false}};
inline constexpr int kNumDevices = std::size(kCards), kStreamsPerDevice = 3;
inline constexpr int kPinned = -1;  // in place of a device: host memory that any can reach

struct Stream;

// What a capture holds. Each puts its work on a stream, and returns what went wrong, if anything.
using Graph = std::vector<std::function<std::string(const Stream&)>>;

// A device's first stream is its default one.
struct Stream {
  int device;
  Graph* capture = nullptr;
};
inline Stream streams[kNumDevices][kStreamsPerDevice] = {{{0}, {0}, {0}}, {{1}, {1}, {1}}};

struct Settings {
  bool is_capturing = false;  // as if the framework were
  uint64_t seed = 0;          // of the order in which threads run
  // The device whose context is current, or none. Until there is one, CUDA reports device 0.
  std::optional<int> context;
  int stream = 1;  // the framework's current one, on each device
  int64_t free_bytes = 4 << 20;
  int major = 9;            // of the compute capability
  int largest_cluster = 8;  // less on a card that is shared out
};

struct Counts {
  // Calls from the host. The kernels inside a graph are no launches.
  int64_t launches = 0, graph_launches = 0, copies = 0, syncs = 0, allocations = 0;
  int64_t early_launches = 0;  // of `launches`
  int64_t loaded_bytes = 0, stored_bytes = 0;
  int64_t products = 0;        // a warp's instructions on the tensor cores
  int64_t bank_conflicts = 0;  // in load_matrices and copy_async
  int64_t contexts = 0;        // a bit for each device that cudaSetDevice made sure had one
  // The most of any launch. A multiprocessor is taken to hold one block.
  int64_t blocks = 0, waves = 0, barriers = 0;
};

inline Settings settings;
inline Counts counts;
inline thread_local int open_captures = 0;

inline int current_device() { return settings.context.value_or(0); }

// Device memory belongs to the stream that was the framework's current one when it was made: only
// there is work sure to come after the writes to it, and before its next owner's.
struct Allocation {
  uintptr_t end;
  const Stream* stream;  // null for pinned memory
};

void* allocate(size_t bytes, int device);
void release(void* memory);
const Allocation* find_allocation(const void* address, size_t bytes);
// Why work on `stream` may not use this memory, or null if it may.
const char* objection(const Allocation& allocation, const Stream& stream);
void check_access(const void* address, size_t bytes, size_t alignment, bool is_store);

// What is known of a kernel on one device. Its static shared memory is learned as it runs.
struct Kernel {
  static constexpr int kSharedBytesWithoutOptIn = 48 << 10;

  std::set<const void*> variables;
  int static_bytes = 0;
  std::optional<int> allowed_bytes;

  int dynamic_limit() const {
    return allowed_bytes.value_or(kSharedBytesWithoutOptIn - static_bytes);
  }
};

struct Launch {
  unsigned blocks, threads, cluster;
  size_t shared_bytes;
  const Stream& stream;
  Kernel& kernel;
  std::function<void()> body;
  bool starts_early;  // a programmatic dependent launch
};

// Runs a whole grid, and returns what went wrong or an empty string.
std::string run_grid(const Launch& launch);

// Within a kernel.
struct Index {
  unsigned x;
};
inline Index thread_idx, block_idx, block_dim, grid_dim;
inline unsigned cluster_dim;

const Launch* running_launch();  // null outside a kernel
[[noreturn]] void trap(const std::string& reason);
void maybe_yield();
void wait_for_kernel_before();
bool kernel_before_may_run();  // as far as this thread knows
// Returns how many threads voted true. `line` tells the barriers of a kernel apart.
int block_barrier(bool vote, int line);
void cluster_arrive();
void cluster_wait();
// Returns the value that each lane of the warp brought.
const uint64_t* warp_exchange(uint64_t value);
// Once every lane has brought its operands, runs `instruction` on them all.
void warp_instruction(void (*instruction)(void* const* lanes), void* operands);
bool is_shared(const void* address, size_t bytes);
void* static_shared(const void* key, size_t bytes);
void* dynamic_shared();
void* map_shared(unsigned rank, const void* variable);

// A thread's copies to shared memory.
struct AsyncCopies {
  struct Copy {
    void* to;
    const void* from;  // null for zeros
    int group;
  };
  std::vector<Copy> pending;
  int groups = 0;
  size_t started = 0;
  std::vector<uint8_t> used_banks;  // by each copy of this lane and the next seven
};
AsyncCopies& async_copies(unsigned thread);  // of the running block

// See csrc/cuda/tensor_cores.cuh.
void mma(bool is_bfloat16, const uint32_t* left, uint32_t right0, uint32_t right1, float* sums);
void load_matrices(bool is_transposed, const void* row, uint32_t* words);
void copy_async(void* to, const void* from, bool is_read);
void commit_copies();
void wait_for_copies(int pending_groups);

}  // namespace emulator
