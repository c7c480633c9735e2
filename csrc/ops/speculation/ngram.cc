#include "ops/speculation/ngram.h"

#include "ops/decode/reading.h"

namespace fd {
namespace {

int64_t read_fewest_drafts(const Call& call) {
  if (!call.args.has("pad_to_max") || call["pad_to_max"].integer == 0) return 0;
  const int64_t columns = call["draft_tokens"].matrix<int64_t>(kAnySize, at_least(1)).cols;
  return call["max_draft_tokens"].integer_in({0, columns - 1});
}

void run(Call& call) {
  const bool has_one_buffer = call.args.has("token_ids_all");
  const Arg &input_ids = history_arg(call, "input_ids"), &pre_ids = history_arg(call);
  const Arg& input_ids_len = call[has_one_buffer ? "prompt_lens" : "input_ids_len"];
  const Arg &step_idx = call["step_idx"], &this_time = call["seq_lens_this_time"];
  const Arg &draft_token_num = call["draft_token_num"], &draft_tokens = call["draft_tokens"];
  const Arg &encoder = call["seq_lens_encoder"], &decoder = call["seq_lens_decoder"];
  const int64_t batch = this_time.vector<int32_t>().size;
  const Extent rows = at_least(batch);
  const NgramParams params{.input_ids = input_ids.matrix<const int64_t>(rows),
                           .pre_ids = read_generated<const int64_t>(call, pre_ids, batch),
                           .input_ids_len = input_ids_len.vector<const int64_t>(rows),
                           .step_idx = step_idx.vector<const int64_t>(rows),
                           .max_dec_len = call["max_dec_len"].vector<const int64_t>(rows),
                           .draft_token_num = draft_token_num.vector<const int32_t>(rows),
                           .encoder = encoder.vector<const int32_t>(rows),
                           .decoder = decoder.vector<const int32_t>(rows),
                           .draft_tokens = draft_tokens.matrix<int64_t>(rows),
                           .this_time = this_time.vector<int32_t>(),
                           .max_ngram_size = call["max_ngram_size"].integer_in({0, kLongestNgram}),
                           .budget = call["token_budget"].integer_in({0, INT32_MAX}),
                           .fewest_drafts = read_fewest_drafts(call),
                           .first_column = !has_one_buffer,
                           .bad_prompt_len = call.alarm(input_ids_len),
                           .bad_step = call.alarm(step_idx),
                           .bad_draft_count = call.alarm(draft_token_num)};

  if (call.checks_contents()) {
    NgramParams host = params;
    host.encoder = call.on_host(encoder).vector<const int32_t>();
    host.decoder = call.on_host(decoder).vector<const int32_t>();
    const HistoryRoom room(call, params.pre_ids, pre_ids, step_idx);
    const auto expect_room = [&](const Arg& counts, const Arg& buffer, int64_t spare_columns) {
      const AnyVector values = call.on_host(counts).any_vector(kIntegers);
      for (int64_t row = 0; row < batch; ++row) {
        if (host.is_decode(row) && values.integer(row) > buffer.size(1) - spare_columns) {
          counts.reject("is ", values.integer(row), " in row ", row, ", but ", buffer.name(),
                        " has ", buffer.size(1), " columns");
        }
      }
    };
    expect_room(input_ids_len, input_ids, 0);
    expect_room(draft_token_num, draft_tokens, 1);
    for (int64_t row = 0; row < batch; ++row) {
      if (host.is_decode(row)) room.expect(row, params.first_column);
    }
  }
  if (batch > 0) call.launch(params);
}

const RegisterOp op(
    {.name = "ngram_match",
     .parameters = {tensor("input_ids"), tensor("input_ids_len"), tensor("pre_ids"),
                    tensor("step_idx"), tensor("draft_token_num"),
                    tensor("draft_tokens").in_place(), tensor("seq_lens_this_time").in_place(),
                    tensor("seq_lens_encoder"), tensor("seq_lens_decoder"), tensor("max_dec_len"),
                    integer("max_ngram_size"), integer("token_budget")},
     .run = run});

std::vector<Parameter> parameters_2026(std::initializer_list<Parameter> more = {}) {
  std::vector<Parameter> parameters = {tensor("token_ids_all"),
                                       tensor("prompt_lens"),
                                       tensor("step_idx"),
                                       tensor("draft_token_num"),
                                       tensor("draft_tokens").in_place(),
                                       tensor("seq_lens_this_time").in_place(),
                                       tensor("seq_lens_encoder"),
                                       tensor("seq_lens_decoder"),
                                       tensor("max_dec_len"),
                                       integer("max_ngram_size"),
                                       integer("token_budget")};
  parameters.insert(parameters.end(), more);
  return parameters;
}

const RegisterOp op_2026({.name = "ngram_match_2026", .parameters = parameters_2026(), .run = run});

const RegisterOp op_with_padding({.name = "ngram_match_with_padding",
                                  .parameters = parameters_2026({integer("max_draft_tokens"),
                                                                 flag("pad_to_max")}),
                                  .run = run});

}  // namespace
}  // namespace fd
