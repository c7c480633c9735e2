#include "ops/decode/penalty.h"

#include "core/call.h"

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

void run(Call& call) {
  const auto& [pre_ids, prompt_ids, prompt_len, logits, repetition, frequency, presence,
               temperature, bad_tokens, cur_len, min_len, eos_ids] = call.args.first_of<12>();
  // FastDeploy's newest form has its logits here, and must get a TypeError before any shape fails.
  prompt_ids.expect(DType::kInt64);
  const AnyMatrix rows_of_logits = logits.any_matrix(kFloats);
  const int64_t batch = rows_of_logits.rows;
  const Extent rows = at_least(batch);
  const PenaltyParams params{.logits = rows_of_logits,
                             .pre_ids = pre_ids.matrix<const int64_t>(rows),
                             .prompt_ids = prompt_ids.matrix<const int64_t>(rows),
                             .bad_tokens = read_bad_tokens(bad_tokens, batch),
                             .prompt_len = prompt_len.vector<const int64_t>(rows),
                             .cur_len = cur_len.vector<const int64_t>(rows),
                             .min_len = min_len.vector<const int64_t>(rows),
                             .eos_ids = eos_ids.vector<const int64_t>(),
                             .repetition = repetition.any_vector(kFloats, rows),
                             .frequency = frequency.any_vector(kFloats, rows),
                             .presence = presence.any_vector(kFloats, rows),
                             .temperature = temperature.any_vector(kFloats, rows)};
  if (params.pre_ids.cols > kLongestHistory) {
    pre_ids.reject("may have ", kLongestHistory, " columns at most, got ", params.pre_ids.cols);
  }

  if (call.checks_contents()) {
    const auto lengths = call.on_host(prompt_len).vector<const int64_t>();
    const auto generated = call.on_host(cur_len).vector<const int64_t>();
    for (int64_t row = 0; row < batch; ++row) {
      if (generated[row] >= 0 && lengths[row] > params.prompt_ids.cols) {
        prompt_len.reject("is ", lengths[row], " in row ", row, ", but prompt_ids has ",
                          params.prompt_ids.cols, " columns");
      }
    }
  }
  if (logits.numel() > 0) call.launch(params);
}

const RegisterOp op({.name = "get_token_penalty_multi_scores",
                     .parameters = {tensor("pre_ids"), tensor("prompt_ids"), tensor("prompt_len"),
                                    tensor("logits").in_place(), tensor("penalty_scores"),
                                    tensor("frequency_scores"), tensor("presence_scores"),
                                    tensor("temperatures"), tensor("bad_tokens"), tensor("cur_len"),
                                    tensor("min_len"), tensor("eos_token_id")},
                     .run = run});

}  // namespace
}  // namespace fd
