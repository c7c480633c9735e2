#include "cpu/threads.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "core/compiler.h"
#include "core/error.h"
#include "cpu/runtime.h"

namespace fd {
namespace {

// Waking a thread takes about as long as streaming this many bytes.
constexpr int64_t kBytesPerRange = 512 << 10;
// These kernels are bound by memory, which a few cores saturate.
constexpr int kMostDefaultThreads = 8;
constexpr int kMostThreads = 1024;

// Threads take ranges as they come, so the caller never waits for one that has not woken yet.
struct Job {
  detail::RangeFunction function;
  const void* closure;
  int64_t count, step;
  int places;  // for workers that have yet to join
  int working = 0;
  std::atomic<int64_t> next = 0;
  std::atomic_flag failed = {};
  std::exception_ptr error = nullptr;

  void work() noexcept {
    try {
      for (int64_t begin; (begin = next.fetch_add(step)) < count;) {
        function(closure, begin, std::min(count, begin + step));
      }
    } catch (...) {
      if (!failed.test_and_set()) error = std::current_exception();
    }
  }
};

class Pool {
 public:
  void run(Job& job) {
    std::unique_lock lock(mutex_);
    for (; num_workers_ < job.places; ++num_workers_) std::thread(&Pool::serve, this).detach();
    // With several callers at once the latest gets the idle workers; each finishes its own job.
    open_job_ = &job;
    lock.unlock();
    job_opened_.notify_all();

    job.work();

    lock.lock();
    if (open_job_ == &job) open_job_ = nullptr;
    worker_left_.wait(lock, [&] { return job.working == 0; });
    if (job.error) std::rethrow_exception(job.error);
  }

 private:
  void serve() {
    const IeeeArithmetic arithmetic;
    std::unique_lock lock(mutex_);
    for (;;) {
      job_opened_.wait(lock, [&] { return open_job_ && open_job_->places > 0; });
      Job& job = *open_job_;
      --job.places;
      ++job.working;
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.working == 0) worker_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_opened_, worker_left_;
  Job* open_job_ = nullptr;
  int num_workers_ = 0;
};

// Never destroyed, since its threads outlive static destructors. A forked child has none of those
// threads, and may have copied a held lock, so it starts a pool of its own.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

int default_num_threads() {
  const char* setting = std::getenv("FASTDEPLOY_NUM_THREADS");
  if (setting == nullptr || *setting == '\0') {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return kMostDefaultThreads;
    return std::min(CPU_COUNT(&cores), kMostDefaultThreads);
  }
  int count = 0;
  const char* end = setting + strlen(setting);
  if (std::from_chars(setting, end, count).ptr != end || count < 1 || count > kMostThreads) {
    fail(ErrorKind::kValue, "FASTDEPLOY_NUM_THREADS must be 1 to ", kMostThreads, ", got '",
         setting, "'");
  }
  return count;
}

std::atomic<int>& thread_setting() {
  static std::atomic<int> count = default_num_threads();
  return count;
}

}  // namespace

int num_threads() { return thread_setting().load(std::memory_order_relaxed); }

void set_num_threads(int count) { thread_setting() = std::clamp(count, 1, kMostThreads); }

void detail::parallel_for(int64_t count, int64_t cost, RangeFunction function,
                          const void* closure) {
  if (count <= 0) return;
  const int64_t step = ceil_div(kBytesPerRange, std::clamp<int64_t>(cost, 1, kBytesPerRange));
  const int threads = std::min<int64_t>(num_threads(), count / step);
  if (threads <= 1) return function(closure, 0, count);
  Job job{function, closure, count, step, threads - 1};
  pool().run(job);
}

}  // namespace fd
