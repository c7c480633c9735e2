// One call of an op: what its `run` function works with.
#pragma once

#include <memory>
#include <optional>

#include "core/alarm.h"
#include "core/error.h"
#include "core/op.h"
#include "cpu/runtime.h"
#include "cuda/runtime.h"

namespace fd {

inline constexpr bool kWithCuda = FD_WITH_CUDA;

class Call {
 public:
  // The call runs on a GPU if any tensor is on one. The rest must then be within its reach.
  Call(const Op& op, Args args, Host& host);
  void finish();

  const Args args;

  const Arg& operator[](const char* name) const { return args.named(name); }

  bool on_cpu() const { return !gpu_; }

  // Allocates the next output as `infer` describes it. `rows` fills in a first dimension that
  // depends on data.
  Arg output(int64_t rows = kUnknown);

  // Whether to check contents that could lead outside a tensor. On a GPU that costs a sync, so it
  // is done only under FASTDEPLOY_CHECK_INPUTS=1. Kernels skip such accesses either way, and report
  // them through an alarm.
  bool checks_contents() const;

  // For a kernel to report bad contents of `arg` with. Take it before the call's first launch.
  Alarm alarm(const Arg& arg) const;

  // Under checks_contents, refuses a vector of integers unless its first `count` are in `range`.
  // Returns the same check for a kernel.
  Bounds expect_values(const Arg& arg, int64_t count, Extent range);

  // `arg`, readable by host code until the call ends. For a GPU tensor this syncs.
  Arg on_host(const Arg& arg);

  // Copies the one element of `from`, on the call's device, into `to`, on the CPU. It syncs.
  void copy_to_host(const void* from, const Arg& to);

  // One seed for all rows, from the framework's generator. In a CUDA graph each replay has its own.
  PerRow<int64_t> random_seed();

  Gpu& gpu() { return *gpu_; }

  // Runs the kernel for these parameters on the call's device. Their header declares
  // `run_cuda(const Params&, Gpu&)`, and `run_cpu(const Params&)` or `run_simd<Isa>` likewise.
  template <class Params>
  void launch(const Params& params) {
    if (gpu_) {
      if constexpr (kWithCuda) run_cuda(params, *gpu_);
      return;
    }
    launch_on_cpu(params);
  }

  // For an op that has no CUDA kernel.
  void expect_cpu() const {
    if (gpu_) fail(ErrorKind::kValue, "it runs only on the CPU");
  }

  template <class Params>
  void launch_on_cpu(const Params& params) {
    const CpuScope scope(*this);
    if constexpr (requires { run_cpu(params); }) {
      run_cpu(params);
    } else {
      with_active_isa([&]<Isa kIsa> { run_simd<kIsa>(params); });
    }
  }

 private:
  class CpuScope {
   public:
    explicit CpuScope(Call& call);
    ~CpuScope();

   private:
    const IeeeArithmetic arithmetic_;
    Host* released_;
  };

  void admit_stranger(const Arg& arg, const Arg& on_gpu);

  const Op& op_;
  Host& host_;
  std::optional<Gpu> gpu_;
  bool uses_pinned_ = false;
  OutputSpecs specs_;
  size_t num_outputs_ = 0;
  int64_t num_elements_ = 0;
  std::vector<std::unique_ptr<char[]>> host_copies_;
};

}  // namespace fd
