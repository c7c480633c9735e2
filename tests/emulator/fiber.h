// A CUDA thread's stack and registers.
#pragma once

#include <cstddef>

namespace emulator {

class Fiber {
 public:
  Fiber();
  Fiber(const Fiber&) = delete;

  // Runs until the fiber suspends. The first time, and after `abandon`, that starts `body`, which
  // never returns.
  void resume(void (*body)());
  void suspend();
  void abandon() { is_started_ = false; }

 private:
  static void start();

  char* stack_;
  void* registers_[5];
  void (*body_)() = nullptr;
  bool is_started_ = false;
};

}  // namespace emulator
