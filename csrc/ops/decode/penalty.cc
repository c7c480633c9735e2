#include "ops/decode/penalty.h"

#include "ops/decode/reading.h"

namespace fd {
namespace {

// One list for each row, or one for all as [n] or [1, n].
Matrix<const int64_t> read_bad_tokens(const Arg& arg, int64_t batch) {
  if (arg.rank == 1) {
    const auto list = arg.vector<const int64_t>();
    return {list.data, batch, list.size, 0, list.stride};
  }
  auto lists = arg.matrix<const int64_t>(arg.size(0) == 1 ? kAnySize : at_least(batch));
  if (lists.rows == 1) lists.row_stride = 0;
  return lists;
}

// What every form has.
PenaltyParams read_params(Call& call, int64_t batch) {
  const Extent rows = at_least(batch);
  const Arg& pre_ids = history_arg(call);
  const PenaltyParams params{
      .logits = call["logits"].any_matrix(kFloats),
      .pre_ids = read_generated<const int64_t>(call, pre_ids, batch),
      .bad_tokens = read_bad_tokens(call["bad_tokens"], batch),
      .bad_lens = call.args.or_none("bad_tokens_lens").vector<const int64_t>(rows),
      .cur_len = call["cur_len"].vector<const int64_t>(rows),
      .min_len = call["min_len"].vector<const int64_t>(rows),
      .eos_ids = call["eos_token_id"].vector<const int64_t>(),
      .repetition = call["penalty_scores"].any_vector(kFloats, rows),
      .frequency = call["frequency_scores"].any_vector(kFloats, rows),
      .presence = call["presence_scores"].any_vector(kFloats, rows),
      .temperature = call["temperatures"].any_vector(kFloats, rows),
      .batch = batch};
  if (pre_ids.size(1) > kLongestHistory) {
    pre_ids.reject("may have ", kLongestHistory, " columns at most, got ", pre_ids.size(1));
  }
  return params;
}

void launch(Call& call, const PenaltyParams& params) {
  if (call["logits"].numel() > 0) call.launch(params);
}

void run(Call& call) {
  const Arg &prompt_ids = call["prompt_ids"], &prompt_len = call["prompt_len"];
  // Other forms have floats here, and must get a TypeError before any shape fails.
  prompt_ids.expect(DType::kInt64);
  const int64_t batch = call["logits"].any_matrix(kFloats).rows;
  PenaltyParams params = read_params(call, batch);
  params.prompt_ids = prompt_ids.matrix<const int64_t>(at_least(batch));
  params.prompt_len = prompt_len.vector<const int64_t>(at_least(batch));
  params.bad_prompt_len = call.alarm(prompt_len);
  if (call.checks_contents()) {
    const auto lengths = call.on_host(prompt_len).vector<const int64_t>();
    const auto generated = call.on_host(call["cur_len"]).vector<const int64_t>();
    for (int64_t row = 0; row < batch; ++row) {
      if (generated[row] >= 0 && lengths[row] > params.prompt_ids.cols) {
        prompt_len.reject("is ", lengths[row], " in row ", row, ", but prompt_ids has ",
                          params.prompt_ids.cols, " columns");
      }
    }
  }
  launch(call, params);
}

void run_2026(Call& call) {
  PenaltyParams params = read_params(call, call["logits"].any_matrix(kFloats).rows);
  params.prompt_ids = params.pre_ids.ids;
  params.prompt_len = params.pre_ids.prompt_lens;
  launch(call, params);
}

void run_speculative(Call& call) {
  PenaltyParams params = read_params(call, call["seq_lens_this_time"].vector<const int32_t>().size);
  params.sequences =
      call["batch_id_per_token_output"].vector<const int32_t>(at_least(params.logits.rows));
  params.first_rows = call["cu_seqlens_q_output"].vector<const int32_t>(at_least(params.batch));
  params.bad_cur_len = call.alarm(call["cur_len"]);
  if (call.checks_contents()) {
    const HistoryRoom room(call, params.pre_ids, call["token_ids_all"], call["cur_len"]);
    const auto sequences = call.on_host(call["batch_id_per_token_output"]).vector<const int32_t>();
    for (int64_t row = 0; row < params.logits.rows; ++row) {
      if (within(sequences[row], params.batch)) room.expect(sequences[row]);
    }
  }
  launch(call, params);
}

std::vector<Parameter> parameters_2026(std::initializer_list<Parameter> more = {}) {
  std::vector<Parameter> parameters = {
      tensor("token_ids_all"),    tensor("logits").in_place(), tensor("penalty_scores"),
      tensor("frequency_scores"), tensor("presence_scores"),   tensor("temperatures"),
      tensor("bad_tokens"),       tensor("bad_tokens_lens"),   tensor("prompt_lens"),
      tensor("cur_len"),          tensor("min_len"),           tensor("eos_token_id")};
  parameters.insert(parameters.end(), more);
  return parameters;
}

const RegisterOp op_2026({.name = "get_token_penalty_multi_scores_2026",
                          .parameters = parameters_2026(),
                          .run = run_2026});

const RegisterOp speculative_op({.name = "speculate_get_token_penalty_multi_scores",
                                 .parameters = parameters_2026({tensor("seq_lens_this_time"),
                                                                tensor("batch_id_per_token_output"),
                                                                tensor("cu_seqlens_q_output")}),
                                 .run = run_speculative});

const RegisterOp op({.name = "get_token_penalty_multi_scores",
                     .parameters = {tensor("pre_ids"), tensor("prompt_ids"), tensor("prompt_len"),
                                    tensor("logits").in_place(), tensor("penalty_scores"),
                                    tensor("frequency_scores"), tensor("presence_scores"),
                                    tensor("temperatures"), tensor("bad_tokens"), tensor("cur_len"),
                                    tensor("min_len"), tensor("eos_token_id")},
                     .run = run});

}  // namespace
}  // namespace fd
