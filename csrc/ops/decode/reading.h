// Arguments that several of FastDeploy's ops have.
#pragma once

#include "core/call.h"
#include "core/each.h"
#include "ops/decode/generated.h"

namespace fd {

// The op's token_ids_all, or in an older form the buffer of that other name.
inline const Arg& history_arg(const Call& call, const char* older = "pre_ids") {
  return call.args.has("token_ids_all") ? call["token_ids_all"] : call[older];
}

template <class T>
Generated<T> read_generated(Call& call, const Arg& buffer, int64_t batch) {
  const Arg& prompt_lens = call.args.or_none("prompt_lens");
  Generated<T> generated{buffer.matrix<T>(at_least(batch)),
                         prompt_lens.vector<const int64_t>(at_least(batch))};
  generated.prompt_bounds = call.expect_values(prompt_lens, batch, {0, generated.ids.cols});
  return generated;
}

// The same, for host code to ask how much room each row has.
template <class T>
Generated<T> on_host(Call& call, Generated<T> generated) {
  generated.prompt_lens = call.on_host(call.args.or_none("prompt_lens")).vector<const int64_t>();
  return generated;
}

inline StopSequences read_stop_sequences(const Call& call, Extent rows) {
  const auto ids = call["stop_seqs"].any_array(DType::kInt64, rows, kAnySize, kAnySize);
  return {ids, call["stop_seqs_len"].matrix<const int32_t>(rows, ids.sizes[1])};
}

// Launches a kernel that reports in `params.is_busy`, for a flag that may be on the CPU.
template <class Params>
void launch_reporting(Call& call, Params params, const Arg& flag) {
  params.is_busy = flag.vector<bool>(1);
  if (flag.device.is_cpu() == call.on_cpu()) return call.launch(Summed<Params>{params});

  // The copy would refuse too, but only after the kernel had joined the graph.
  if (call.gpu().is_capturing()) flag.reject("must be on the GPU while a CUDA graph is captured");
  params.is_busy.data = call.gpu().scratch<bool>(1);
  call.launch(Summed<Params>{params});
  call.copy_to_host(params.is_busy.data, flag);
}

}  // namespace fd
