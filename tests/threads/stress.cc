// Takes the thread pool through each of its states, for scripts/sanitize_threads. The items are
// plain memory, so ThreadSanitizer reports any hand-over that the pool fails to order.
// With the argument `race`, ranges share a counter, which shows that a race would be seen.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

#include "cpu/threads.h"

namespace {

using namespace std::chrono_literals;

constexpr int64_t kWholeRange = 64 << 10;  // the cost at which one item is a range
constexpr auto kPastSpinning = 2ms;        // a thread that waits this long has gone to sleep

std::atomic<int64_t> items_of_workers = 0;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

// A job whose size, pace and fate are random. Few items wake no worker, and use those that spin.
void run_job(std::mt19937& random) {
  const int count = random() % 2 ? 2 + random() % 6 : 8 + random() % 200;
  const int slow = random() % 8 == 0 ? random() % count : -1;
  const bool throws = random() % 10 == 0;
  const auto caller = std::this_thread::get_id();
  std::vector<int> visits(count);
  try {
    fd::parallel_for(count, kWholeRange, [&](int64_t begin, int64_t end) {
      std::this_thread::yield();  // so that workers get a share on a machine of few cores
      if (std::this_thread::get_id() != caller) {
        items_of_workers.fetch_add(end - begin, std::memory_order_relaxed);  // orders nothing
      }
      for (int64_t item = begin; item < end; ++item) {
        if (item == slow) std::this_thread::sleep_for(kPastSpinning);
        if (throws && item % 2 == 1) throw std::length_error("from a range");
        ++visits[item];
      }
    });
  } catch (const std::length_error&) {
    return require(throws, "an error reaches only its own caller");
  }
  require(!throws, "an error reaches its caller");
  for (const int each : visits) require(each == 1, "each item is visited once");
}

void run_jobs(int seed, int count) {
  std::mt19937 random(seed);
  for (int job = 0; job < count; ++job) {
    if (random() % 50 == 0) fd::set_num_threads(1 + random() % 6);
    if (random() % 10 == 0) std::this_thread::sleep_for(kPastSpinning);
    run_job(random);
  }
}

void race() {
  int64_t shared = 0;
  fd::parallel_for(64, kWholeRange, [&](int64_t, int64_t) {
    ++shared;
    std::this_thread::sleep_for(10ms);
    ++shared;
  });
}

}  // namespace

int main(int argc, char** argv) {
  fd::set_num_threads(4);
  if (argc > 1 && std::string_view(argv[1]) == "race") {
    race();
    return 0;
  }
  run_jobs(0, 1000);
  {
    std::vector<std::jthread> callers;
    for (int seed = 1; seed <= 3; ++seed) callers.emplace_back(run_jobs, seed, 500);
  }
  require(items_of_workers > 1000, "workers took part");
  std::printf("2500 jobs, with %ld items on workers\n", items_of_workers.load());
}
