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

// Host code's check that a row's count of generated ids fits the columns after its prompt.
template <class T>
class HistoryRoom {
 public:
  HistoryRoom(Call& call, Generated<T> generated, const Arg& buffer, const Arg& counts)
      : generated_(generated), buffer_(buffer), counts_(call.on_host(counts)) {
    generated_.prompt_lens = call.on_host(call.args.or_none("prompt_lens")).vector<const int64_t>();
  }

  int64_t count(int64_t row) const { return counts_.vector<const int64_t>()[row]; }

  // `spare` more columns must be free.
  void expect(int64_t row, int64_t spare = 0) const {
    if (count(row) <= generated_[row].size - spare) return;
    counts_.reject("is ", count(row), " in row ", row, ", but ", buffer_.name(), " has ",
                   generated_[row].size, " columns for generated ids");
  }

 private:
  Generated<T> generated_;
  const Arg &buffer_, counts_;
};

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
