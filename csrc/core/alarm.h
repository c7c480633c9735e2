// How a CUDA kernel reports bad contents, which the host could see only by waiting for the device.
//
// Each GPU has a flag in pinned memory. A kernel that meets a bad value stays inside its tensors,
// and writes there which op and argument it was. The host reads the flag at each later call. Good
// input never touches the flag, and a replayed graph reports like any launch.
#pragma once

#include "core/memory.h"

namespace fd {

class Gpu;
struct Op;
struct Parameter;

// Stands for one argument of a call. Without a flag, as on the CPU, it does nothing.
struct Alarm {
  uint32_t* flag = nullptr;
  uint32_t culprit = 0;

  // Returns `is_good`. It must be false only for contents that the op's host check refuses.
  FD_SHARED bool check(bool is_good) const {
    // The first report stays, since later faults may only follow from it.
    if (!is_good && flag != nullptr && load(flag) == 0) store(flag, culprit);
    return is_good;
  }
};

// An alarm for an argument whose values have a range.
struct Bounds {
  int64_t min = 0, max = 0;
  Alarm alarm;

  // Returns `value`.
  FD_SHARED int64_t check(int64_t value) const {
    alarm.check(min <= value && value <= max);
    return value;
  }
};

// `op` is in the table of ops, and `parameter` is one of its own.
Alarm make_alarm(const Gpu& gpu, const Op& op, const Parameter& parameter);

// Raises what a kernel on this GPU has reported, if anything, and clears the flag.
void raise_reported(const Gpu& gpu);

}  // namespace fd
