// Refusals that every binding needs while it reads a tensor.
#pragma once

#include "core/arg.h"

namespace fd {

inline void set_rank(Arg& arg, int64_t rank) {
  if (rank > kMaxRank) arg.reject("must have at most ", kMaxRank, " dimensions, got ", rank);
  arg.rank = static_cast<int>(rank);
}

template <class Name>
[[noreturn]] void reject_dtype(const Arg& arg, const Name& dtype) {
  fail(ErrorKind::kType, arg.name(), " has dtype ", dtype, ", but ops take only bool, int32, ",
       "int64, float16, bfloat16, float32 and float64");
}

[[noreturn]] inline void reject_device(const Arg& arg) {
  arg.reject("must be on the CPU or a CUDA device");
}

}  // namespace fd
