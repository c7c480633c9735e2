#include "ops/decode/update.h"

#include "ops/decode/reading.h"

namespace fd {
namespace {

NextInputs read_inputs(const Call& call) {
  const auto this_time = call["seq_lens_this_time"].vector<int32_t>();
  const Extent rows = at_least(this_time.size);
  return {this_time, call["seq_lens_encoder"].vector<int32_t>(rows),
          call["seq_lens_decoder"].vector<int32_t>(rows),
          call["input_ids"].matrix<int64_t>(rows, at_least(1)),
          call["next_tokens"].vector<const int64_t>(rows)};
}

void run(Call& call) {
  const NextInputs inputs = read_inputs(call);
  const Extent rows = at_least(inputs.num_items());
  const UpdateParams params{inputs, call["stop_flags"].vector<const bool>(rows),
                            call["is_block_step"].vector<const bool>(rows),
                            call.args.or_none("stop_nums").vector<const int64_t>(1)};
  launch_reporting(call, params, call["not_need_stop"]);
}

const RegisterOp op(
    {.name = "update_inputs",
     .parameters = {tensor("stop_flags"), tensor("not_need_stop").in_place().or_on_cpu(),
                    tensor("seq_lens_this_time").in_place(), tensor("seq_lens_encoder").in_place(),
                    tensor("seq_lens_decoder").in_place(), tensor("input_ids").in_place(),
                    tensor("stop_nums"), tensor("next_tokens"), tensor("is_block_step")},
     .run = run});

const RegisterOp op_2026(
    {.name = "update_inputs_2026",
     .parameters = {tensor("stop_flags"), tensor("not_need_stop").in_place().or_on_cpu(),
                    tensor("seq_lens_this_time").in_place(), tensor("seq_lens_encoder").in_place(),
                    tensor("seq_lens_decoder").in_place(), tensor("input_ids").in_place(),
                    tensor("next_tokens"), tensor("is_block_step")},
     .run = run});

void run_paged(Call& call) {
  const NextInputs inputs = read_inputs(call);
  const Extent rows = at_least(inputs.num_items());
  const auto expect_lengths = [&](const char* name) {
    return call.expect_values(call[name], inputs.num_items(), {0, INT32_MAX / 2});
  };
  const PagedUpdateParams params{inputs,
                                 call["stop_flags"].vector<bool>(rows),
                                 call["is_block_step"].vector<bool>(rows),
                                 call["step_seq_lens_decoder"].vector<int32_t>(rows),
                                 call["topk_ids"].vector<int64_t>(rows),
                                 call["prompt_lens"].vector<const int64_t>(rows),
                                 call["block_tables"].matrix<const int32_t>(rows),
                                 call["block_size"].integer_in(at_least(1)),
                                 call["prefill_one_step_stop"].integer != 0,
                                 expect_lengths("seq_lens_this_time"),
                                 expect_lengths("seq_lens_decoder")};
  launch_reporting(call, params, call["not_need_stop"]);
}

const RegisterOp paged_op(
    {.name = "update_inputs_v1",
     .parameters = {tensor("stop_flags").in_place(), tensor("not_need_stop").in_place().or_on_cpu(),
                    tensor("seq_lens_this_time").in_place(), tensor("seq_lens_encoder").in_place(),
                    tensor("seq_lens_decoder").in_place(),
                    tensor("step_seq_lens_decoder").in_place(), tensor("prompt_lens"),
                    tensor("topk_ids").in_place(), tensor("input_ids").in_place(),
                    tensor("block_tables"), tensor("next_tokens"),
                    tensor("is_block_step").in_place(), integer("block_size"),
                    flag("prefill_one_step_stop")},
     .run = run_paged});

}  // namespace
}  // namespace fd
