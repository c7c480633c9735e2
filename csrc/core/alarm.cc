#include "core/alarm.h"

#include <atomic>

#include "core/op.h"
#include "cuda/runtime.h"

namespace fd {

Alarm make_alarm(const Gpu& gpu, const Op& op, const Parameter& parameter) {
  uint32_t* const flag = gpu.flag();
  if (flag == nullptr) {
    fail(ErrorKind::kRuntime, "a CUDA graph cannot capture the first call on a GPU, which sets up ",
         "the reporting of bad input. Make the call once before the capture");
  }
  const auto place = (&op - all_ops().data()) * kMostParameters + (&parameter - &op.parameters[0]);
  return {flag, static_cast<uint32_t>(place + 1)};
}

void raise_reported(const Gpu& gpu) {
  uint32_t* const flag = gpu.flag();
  if (flag == nullptr || std::atomic_ref(*flag).load(std::memory_order_relaxed) == 0) return;
  // An error would spoil a capture, so it is kept for the next call.
  if (gpu.is_capturing()) return;
  // Or the rest of the kernel, and those behind it, would report the same fault again.
  gpu.wait();
  const uint32_t culprit = std::atomic_ref(*flag).exchange(0);
  if (culprit == 0) return;  // another thread has it
  const Op& op = all_ops()[(culprit - 1) / kMostParameters];
  fail(ErrorKind::kValue, "an earlier call of ", op.name, " on GPU ", gpu.ordinal(),
       " had a bad value in ", op.parameters[(culprit - 1) % kMostParameters].name,
       ", so its results are wrong. Set FASTDEPLOY_CHECK_INPUTS=1 to get the error from that call,",
       " with the value and its row");
}

}  // namespace fd
