// Lookups in order of row, then of position. That brings a row's lookups together in a fixed order,
// so kernels need no atomics and give the same bits on every run.
#pragma once

#include "cuda/for_each.cuh"
#include "ops/embedding/lookups.h"

namespace fd {

struct SortedLookups {
  Vector<uint64_t> keys;

  FD_SHARED static uint64_t key(int64_t row, int64_t position) { return row << 32 | position; }
  FD_SHARED static int64_t row_of(uint64_t key) { return key >> 32; }
  FD_SHARED static int64_t position_of(uint64_t key) { return key & UINT32_MAX; }

  FD_SHARED bool starts_a_row(int64_t i) const {
    return i == 0 || row_of(keys[i - 1]) != row_of(keys[i]);
  }
};

// One pass of a merge sort. Keys are distinct, so a key's place among the merged runs is the count
// of smaller keys in them, which each thread finds alone.
struct MergeRuns {
  static constexpr int kWays = 8;

  Lookups lookups;
  Vector<uint64_t> from, to;  // the first pass reads `lookups` in place of `from`
  int64_t run_length;

  FD_SHARED int64_t num_items() const { return to.size; }

  FD_SHARED uint64_t key_at(int64_t i) const {
    return run_length == 1 ? SortedLookups::key(lookups.row_at(i), i) : from[i];
  }

  FD_SHARED void process(int64_t item) const {
    const uint64_t key = key_at(item);
    const int64_t first = item & -(kWays * run_length);
    // The searches advance together, so that their loads overlap.
    uint32_t smaller[kWays] = {};
    for (int64_t step = run_length; step > 0; step /= 2) {
#pragma unroll
      for (int way = 0; way < kWays; ++way) {
        const int64_t offset = smaller[way] + step - 1, probe = first + way * run_length + offset;
        if (offset < run_length && probe < to.size && key_at(probe) < key) smaller[way] += step;
      }
    }
    int64_t place = first;
#pragma unroll
    for (const uint32_t count : smaller) place += count;
    to.set(place, key);
  }
};

// There is at least one lookup.
inline SortedLookups sort_lookups(const Lookups& lookups, Gpu& gpu) {
  const int64_t count = lookups.size();
  uint64_t* scratch = gpu.scratch<uint64_t>(2 * count);
  MergeRuns pass{lookups, {scratch, count}, {scratch + count, count}, 1};
  do {
    for_each_item(pass, gpu);
    std::swap(pass.from, pass.to);
    pass.run_length *= MergeRuns::kWays;
  } while (pass.run_length < count);
  return {pass.from};
}

}  // namespace fd
