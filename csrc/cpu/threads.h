// A small thread pool. It is not OpenMP, because Paddle brings Intel's runtime and a second one in
// the process would spin against it.
#pragma once

#include <cstdint>

namespace fd {

// FASTDEPLOY_NUM_THREADS, or else the cores that the process may use.
int num_threads();
void set_num_threads(int count);

namespace detail {
using RangeFunction = void (*)(const void* closure, int64_t begin, int64_t end);
void parallel_for(int64_t count, int64_t cost, RangeFunction function, const void* closure);
}  // namespace detail

// Calls `body(begin, end)` on ranges that cover [0, count). `cost` is about the bytes that one item
// touches: work too small to repay waking a thread stays on the caller's.
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  const auto call = [](const void* closure, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(closure))(begin, end);
  };
  detail::parallel_for(count, cost, call, &body);
}

}  // namespace fd
