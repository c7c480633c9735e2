#include "ops/decode/stop.h"

#include "ops/decode/reading.h"

namespace fd {
namespace {

void run(Call& call) {
  const Arg &pre_ids = history_arg(call), &step_idx = call["step_idx"];
  const auto sampled = call["topk_ids"].vector<int64_t>();
  const Extent rows = at_least(sampled.size);
  const StopParams params{.sampled = sampled,
                          .next_tokens = call["next_tokens"].vector<int64_t>(rows),
                          .stop_flags = call["stop_flags"].vector<bool>(rows),
                          .this_time = call["seq_lens"].vector<const int32_t>(rows),
                          .end_ids = {call["end_ids"].vector<const int64_t>(at_least(1))},
                          .step_idx = step_idx.vector<const int64_t>(rows),
                          .min_tokens = call.args.or_none("min_tokens").vector<const int64_t>(rows),
                          .pre_ids = read_generated<const int64_t>(call, pre_ids, sampled.size),
                          .sequences = read_stop_sequences(call, rows),
                          .beam_search = call["beam_search"].integer != 0,
                          .stops_every_row = call["prefill_one_step_stop"].integer != 0,
                          .bad_step = call.alarm(step_idx)};

  if (call.checks_contents()) {
    const HistoryRoom room(call, params.pre_ids, pre_ids, step_idx);
    const StopSequences sequences{params.sequences.ids,
                                  call.on_host(call["stop_seqs_len"]).matrix<const int32_t>()};
    for (int64_t row = 0; row < sampled.size; ++row) {
      // A row with no sequence to compare never reads its history.
      if (sequences.any_can_match(row, room.count(row))) room.expect(row);
    }
  }
  call.launch(Each<StopParams>{params});
}

const RegisterOp op(
    {.name = "set_stop_value_multi_ends",
     .parameters = {tensor("topk_ids").in_place(), tensor("stop_flags").in_place(),
                    tensor("seq_lens"), tensor("end_ids"), tensor("next_tokens").in_place(),
                    tensor("pre_ids"), tensor("step_idx"), tensor("stop_seqs"),
                    tensor("stop_seqs_len"), flag("beam_search"), flag("prefill_one_step_stop")},
     .run = run});

const RegisterOp op_with_min_tokens(
    {.name = "set_stop_value_multi_ends_with_min_tokens",
     .parameters = {tensor("topk_ids").in_place(), tensor("stop_flags").in_place(),
                    tensor("seq_lens"), tensor("end_ids"), tensor("next_tokens").in_place(),
                    tensor("pre_ids"), tensor("step_idx"), tensor("stop_seqs"),
                    tensor("stop_seqs_len"), tensor("min_tokens"), flag("beam_search"),
                    flag("prefill_one_step_stop")},
     .run = run});

const RegisterOp op_2026(
    {.name = "set_stop_value_multi_ends_2026",
     .parameters = {tensor("topk_ids").in_place(), tensor("stop_flags").in_place(),
                    tensor("seq_lens"), tensor("end_ids"), tensor("next_tokens").in_place(),
                    tensor("token_ids_all"), tensor("prompt_lens"), tensor("step_idx"),
                    tensor("stop_seqs"), tensor("stop_seqs_len"), tensor("min_tokens"),
                    flag("beam_search"), flag("prefill_one_step_stop")},
     .run = run});

}  // namespace
}  // namespace fd
