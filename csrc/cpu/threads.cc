#include "cpu/threads.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <system_error>
#include <thread>

#include "core/compiler.h"
#include "core/error.h"
#include "cpu/runtime.h"

namespace fd {
namespace {

// Handing a range to a thread that is spinning takes about as long as streaming a tenth of this,
// and waking one that sleeps as long as the second.
constexpr int64_t kBytesPerRange = 64 << 10, kBytesWorthWaking = 512 << 10;
// Longer than the gaps between the calls of a model's step, and too short to notice when idle.
constexpr std::chrono::microseconds kSpinTime(500);
constexpr int kMostThreads = 1024;

// Whether `is_ready()` came true within kSpinTime.
template <class IsReady>
bool spin_until(IsReady is_ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (is_ready()) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    std::this_thread::yield();  // the thread that is awaited may need this core
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Threads take ranges as they come, so the caller never waits for one that has not woken yet.
// Ranges start long, which keeps memory streaming, and end short, so that all finish together.
struct Job {
  detail::RangeFunction function;
  const void* closure;
  int64_t count, shortest;
  int threads;
  std::atomic<int64_t> next = 0;
  std::atomic_flag failed = {};
  std::exception_ptr error = nullptr;

  void work() noexcept {
    try {
      for (int64_t begin = next; begin < count;) {
        const int64_t end =
            std::min(count, begin + std::max(shortest, (count - begin) / (2 * threads)));
        if (!next.compare_exchange_weak(begin, end)) continue;
        function(closure, begin, end);
        begin = next;
      }
    } catch (...) {
      if (!failed.test_and_set()) error = std::current_exception();
    }
  }
};

class Pool {
 public:
  // With several callers at once, the first has the workers and the others work alone.
  void run(Job& job, bool wakes_workers) {
    const std::unique_lock owner(owner_, std::try_to_lock);
    if (owner) open(job, wakes_workers);
    job.work();
    if (owner) close();
    if (job.error) std::rethrow_exception(job.error);
  }

 private:
  // `gate_` counts the places that are left for workers, times this, plus the workers inside.
  static constexpr int kPlace = 2 * kMostThreads;

  void start_workers(int count) try {
    for (; num_workers_ < count; ++num_workers_) std::thread(&Pool::serve, this).detach();
  } catch (const std::system_error& error) {
    fail(ErrorKind::kRuntime, "only ", num_workers_ + 1, " of ", count + 1,
         " threads could start (", error.what(), "). Set FASTDEPLOY_NUM_THREADS to fewer");
  }

  void open(Job& job, bool wakes_workers) {
    if (wakes_workers) start_workers(job.threads - 1);
    job_ = &job;
    gate_ = (job.threads - 1) * kPlace;
    if (wakes_workers && sleepers_ > 0) notify(job_opened_);
  }

  void close() {
    gate_ &= kPlace - 1;
    const auto is_empty = [&] { return gate_ == 0; };
    if (!spin_until(is_empty)) sleep_until(worker_left_, is_empty);
  }

  void serve() {
    const IeeeArithmetic arithmetic;
    const auto enter = [&] {
      for (int gate = gate_; gate >= kPlace;) {
        if (gate_.compare_exchange_weak(gate, gate - kPlace + 1)) return true;
      }
      return false;
    };
    for (;;) {
      if (!spin_until(enter)) {
        // A worker that wakes too late for its job spins for the next one.
        const int64_t seen = notices_;
        sleep_until(job_opened_, [&] { return notices_ != seen || gate_ >= kPlace; });
        continue;
      }
      job_->work();
      if (--gate_ == 0 && sleepers_ > 0) notify(worker_left_);
    }
  }

  template <class IsReady>
  void sleep_until(std::condition_variable& event, IsReady is_ready) {
    std::unique_lock lock(sleep_);
    ++sleepers_;
    event.wait(lock, is_ready);
    --sleepers_;
  }

  void notify(std::condition_variable& event) {
    const std::lock_guard lock(sleep_);
    ++notices_;
    event.notify_all();
  }

  std::mutex owner_, sleep_;
  std::condition_variable job_opened_, worker_left_;
  Job* job_ = nullptr;
  int num_workers_ = 0;
  std::atomic<int> gate_ = 0, sleepers_ = 0;
  std::atomic<int64_t> notices_ = 0;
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

// A container may see every core of its host, and have a quota of a few.
int usable_cores() {
  cpu_set_t set;
  int64_t cores = sched_getaffinity(0, sizeof(set), &set) == 0 ? CPU_COUNT(&set) : kMostThreads;
  if (int64_t quota, period;
      std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, ceil_div(quota, period));
  }
  return std::clamp<int64_t>(cores, 1, kMostThreads);
}

int default_num_threads() {
  const char* setting = std::getenv("FASTDEPLOY_NUM_THREADS");
  if (setting == nullptr || *setting == '\0') return usable_cores();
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
  Job job{function, closure, count, step, threads};
  pool().run(job, count >= ceil_div(kBytesWorthWaking, std::max<int64_t>(cost, 1)));
}

}  // namespace fd
