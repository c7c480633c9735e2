#include "ops/decode/stop.h"

#include "core/call.h"

namespace fd {
namespace {

void run(Call& call) {
  const auto& [topk_ids, stop_flags, seq_lens, end_ids, next_tokens, pre_ids, step_idx, stop_seqs,
               stop_seqs_len, beam_search, one_step_stop] = call.args.first_of<11>();
  const auto sampled = topk_ids.vector<int64_t>();
  const Extent rows = at_least(sampled.size);
  const StopParams params{
      .sampled = sampled,
      .next_tokens = next_tokens.vector<int64_t>(rows),
      .stop_flags = stop_flags.vector<bool>(rows),
      .this_time = seq_lens.vector<const int32_t>(rows),
      .end_ids = end_ids.vector<const int64_t>(at_least(1)),
      .step_idx = step_idx.vector<const int64_t>(rows),
      .pre_ids = pre_ids.matrix<const int64_t>(rows),
      .stop_seqs = stop_seqs.any_array(DType::kInt64, rows, kAnySize, kAnySize),
      .stop_seqs_len = stop_seqs_len.matrix<const int32_t>(rows, stop_seqs.sizes[1]),
      .beam_search = beam_search.integer != 0,
      .stops_every_row = one_step_stop.integer != 0};

  if (call.checks_contents()) {
    const auto steps = call.on_host(step_idx).vector<const int64_t>();
    const auto lengths = call.on_host(stop_seqs_len).matrix<const int32_t>();
    for (int64_t row = 0; row < sampled.size; ++row) {
      if (steps[row] <= params.pre_ids.cols) continue;
      // A row with no sequence to compare never reads its history.
      for (int64_t index = 0; index < lengths.cols; ++index) {
        if (!params.can_match(lengths[row][index], steps[row])) continue;
        step_idx.reject("is ", steps[row], " in row ", row, ", but pre_ids has ",
                        params.pre_ids.cols, " columns");
      }
    }
  }
  call.launch(params);
}

const RegisterOp op(
    {.name = "set_stop_value_multi_ends",
     .parameters = {tensor("topk_ids").in_place(), tensor("stop_flags").in_place(),
                    tensor("seq_lens"), tensor("end_ids"), tensor("next_tokens").in_place(),
                    tensor("pre_ids"), tensor("step_idx"), tensor("stop_seqs"),
                    tensor("stop_seqs_len"), flag("beam_search"), flag("prefill_one_step_stop")},
     .run = run});

}  // namespace
}  // namespace fd
