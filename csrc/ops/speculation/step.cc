#include "ops/speculation/step.h"

#include "ops/decode/reading.h"

namespace fd {
namespace {

const Arg& required(const Call& call, const char* name) {
  if (!call[name].given()) {
    call[name].reject("is needed by verify_strategy ", call["verify_strategy"].integer);
  }
  return call[name];
}

void run_accept(Call& call) {
  AcceptParams params{.outputs = call["step_output_ids"].matrix<int64_t>(kAnySize, at_least(1)),
                      .by_candidates = call["verify_strategy"].integer_in({0, 2}) == 0,
                      .this_time = call["seq_lens_this_time"].vector<const int32_t>(
                          {0, call["step_output_ids"].size(0)}),
                      .end_ids = {call["end_tokens"].vector<const int64_t>(at_least(1))},
                      .rejects_all = call["reject_all"].integer != 0,
                      .accepts_all = call["accept_all"].integer != 0};
  const Extent rows = at_least(params.this_time.size);
  params.counts = call["step_output_len"].vector<int32_t>(at_least(params.outputs.rows));
  params.drafts = call["step_input_ids"].matrix<const int64_t>(rows, params.outputs.cols);
  params.stop_flags = call["stop_flags"].vector<const bool>(rows);
  params.is_blocked = call["is_block_step"].vector<const bool>(rows);
  params.encoder = call["seq_lens_encoder"].vector<const int32_t>(rows);
  params.first_logits = call["cu_seqlens_q_output"].vector<const int32_t>(rows);
  params.reasoning = call["reasoning_status"].vector<const int32_t>(rows);
  params.max_dec_len = call["max_dec_len"].vector<const int64_t>(rows);
  params.step_idx = call["step_idx"].vector<const int64_t>(rows);
  if (params.by_candidates) {
    params.candidates =
        required(call, "candidate_ids").matrix<const int64_t>(kAnySize, at_least(1));
    params.logit_rows = params.candidates.rows;
    params.scores = required(call, "candidate_scores")
                        .matrix<const float>(params.logit_rows, params.candidates.cols);
    params.candidate_lens =
        required(call, "candidate_lens").vector<const int32_t>(params.logit_rows);
    params.top_p = call["topp"].vector<const float>(rows);
    params.seed = call["seed"].per_row_integer(rows);
    if (!call["seed"].given()) params.seed = call.random_seed();
  } else {
    params.targets = required(call, "target_tokens").vector<const int64_t>();
    params.logit_rows = params.targets.size;
  }
  params.first_logit_bounds = call.expect_values(call["cu_seqlens_q_output"], params.this_time.size,
                                                 {0, params.logit_rows});
  call.launch(Each<AcceptParams>{params});
}

const RegisterOp accept_op({.name = "verify_draft_tokens",
                            .parameters = {tensor("step_output_ids").in_place(),
                                           tensor("step_output_len").in_place(),
                                           tensor("step_input_ids"),
                                           tensor("target_tokens").optional(),
                                           tensor("candidate_ids").optional(),
                                           tensor("candidate_scores").optional(),
                                           tensor("candidate_lens").optional(),
                                           tensor("topp"),
                                           tensor("stop_flags"),
                                           tensor("seq_lens_encoder"),
                                           tensor("seq_lens_this_time"),
                                           tensor("end_tokens"),
                                           tensor("is_block_step"),
                                           tensor("cu_seqlens_q_output"),
                                           tensor("reasoning_status"),
                                           tensor("max_dec_len"),
                                           tensor("step_idx"),
                                           integer("verify_strategy"),
                                           flag("reject_all"),
                                           flag("accept_all"),
                                           per_row(integer("seed")).optional()},
                            .run = run_accept});

void run_stop(Call& call) {
  const auto accepted = call["accept_tokens"].matrix<int64_t>(kAnySize, at_least(1));
  const Extent rows = at_least(accepted.rows);
  const AcceptedStopParams params{
      accepted,
      call["accept_num"].vector<int32_t>(rows),
      read_generated<const int64_t>(call, call["token_ids_all"], accepted.rows),
      call["step_idx"].vector<const int64_t>(rows),
      call["min_tokens"].vector<const int64_t>(rows),
      call["stop_flags"].vector<const bool>(rows),
      read_stop_sequences(call, rows),
      {call["end_ids"].vector<const int64_t>(at_least(1))},
      call.expect_values(call["accept_num"], accepted.rows, {0, accepted.cols}),
      call.expect_values(call["step_idx"], accepted.rows, kAnySize)};
  if (call.checks_contents()) {
    const HistoryRoom room(call, params.generated, call["token_ids_all"], call["step_idx"]);
    const auto stop_flags = call.on_host(call["stop_flags"]).vector<const bool>();
    for (int64_t row = 0; row < accepted.rows; ++row) {
      if (!stop_flags[row]) room.expect(row);
    }
  }
  call.launch(Each<AcceptedStopParams>{params});
}

const RegisterOp stop_op(
    {.name = "speculate_set_stop_value_multi_seqs",
     .parameters = {tensor("accept_tokens").in_place(), tensor("accept_num").in_place(),
                    tensor("token_ids_all"), tensor("prompt_lens"), tensor("step_idx"),
                    tensor("stop_flags"), tensor("stop_seqs"), tensor("stop_seqs_len"),
                    tensor("end_ids"), tensor("min_tokens")},
     .run = run_stop});

void run_record(Call& call) {
  const auto stop_flags = call["stop_flags"].vector<bool>();
  const int64_t slots = stop_flags.size;
  const Extent rows = at_least(slots);
  RecordParams params{stop_flags,
                      call["is_paused"].vector<const bool>(rows),
                      call["seq_lens_this_time"].vector<int32_t>({0, slots}),
                      call["seq_lens_encoder"].vector<int32_t>(rows),
                      call["seq_lens_decoder"].vector<int32_t>(rows),
                      call["step_output_len"].vector<int32_t>(rows),
                      call["step_input_ids"].matrix<int64_t>(rows, at_least(1)),
                      call["step_output_ids"].matrix<int64_t>(rows),
                      read_generated<int64_t>(call, call["token_ids_all"], slots),
                      call["step_idx"].vector<int64_t>(rows),
                      call["max_dec_len"].vector<const int64_t>(rows),
                      {call["end_tokens"].vector<const int64_t>(at_least(1))}};
  constexpr Extent kLengths(0, INT32_MAX / 2);
  params.count_bounds =
      call.expect_values(call["step_output_len"], slots, {0, params.outputs.cols});
  params.step_bounds = call.expect_values(call["step_idx"], slots, kLengths);
  params.encoder_bounds = call.expect_values(call["seq_lens_encoder"], slots, kLengths);
  params.decoder_bounds = call.expect_values(call["seq_lens_decoder"], slots, kLengths);
  if (call.checks_contents()) {
    const HistoryRoom room(call, params.generated, call["token_ids_all"], call["step_idx"]);
    const auto is_stopped = call.on_host(call["stop_flags"]).vector<const bool>();
    const auto is_paused = call.on_host(call["is_paused"]).vector<const bool>();
    for (int64_t row = 0; row < slots; ++row) {
      if (!is_stopped[row] && !is_paused[row]) room.expect(row);
    }
  }
  launch_reporting(call, params, call["has_running_seqs"]);
}

const RegisterOp record_op(
    {.name = "unified_update_model_status",
     .parameters = {tensor("seq_lens_encoder").in_place(), tensor("seq_lens_decoder").in_place(),
                    tensor("has_running_seqs").in_place().or_on_cpu(),
                    tensor("step_input_ids").in_place(), tensor("step_output_ids").in_place(),
                    tensor("step_output_len").in_place(), tensor("stop_flags").in_place(),
                    tensor("seq_lens_this_time").in_place(), tensor("is_paused"),
                    tensor("token_ids_all").in_place(), tensor("prompt_lens"),
                    tensor("step_idx").in_place(), tensor("end_tokens"), tensor("max_dec_len")},
     .run = run_record});

}  // namespace
}  // namespace fd
