// ucontext only starts a fiber. Switching uses the compiler's own jumps, because swapcontext makes
// a system call each time and a sampled row takes about a million switches.
#include "fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <new>

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;

void* scheduler_registers[5];
const void* scheduler_stack;
size_t scheduler_stack_bytes;
Fiber* starting;

[[noreturn, gnu::noinline, gnu::no_sanitize_address]] void jump_to(void** registers) {
  __builtin_longjmp(registers, 1);
}

// AddressSanitizer has to be told which stack is in use.
void leaving_for([[maybe_unused]] const void* stack, [[maybe_unused]] size_t bytes,
                 [[maybe_unused]] void** state) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(state, stack, bytes);
#endif
}

void arrived([[maybe_unused]] void* state, [[maybe_unused]] const void** left_stack = nullptr,
             [[maybe_unused]] size_t* left_bytes = nullptr) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(state, left_stack, left_bytes);
#endif
}

}  // namespace

Fiber::Fiber()
    : stack_(static_cast<char*>(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (stack_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack_, 1, PROT_NONE);
}

void Fiber::start() {
  arrived(nullptr, &scheduler_stack, &scheduler_stack_bytes);
  starting->body_();
}

[[gnu::no_sanitize_address]] void Fiber::resume(void (*body)()) {
  static void* state;
  if (__builtin_setjmp(scheduler_registers)) return arrived(state);
  leaving_for(stack_, kStackBytes, &state);
  if (is_started_) jump_to(registers_);

  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack_, .ss_size = kStackBytes};
  ASAN_UNPOISON_MEMORY_REGION(stack_, kStackBytes);
  makecontext(&context, start, 0);
  is_started_ = true;
  body_ = body;
  starting = this;
  setcontext(&context);
}

[[gnu::no_sanitize_address]] void Fiber::suspend() {
  void* state = nullptr;
  leaving_for(scheduler_stack, scheduler_stack_bytes, &state);
  if (!__builtin_setjmp(registers_)) jump_to(scheduler_registers);
  arrived(state, &scheduler_stack, &scheduler_stack_bytes);
}

}  // namespace emulator
