#include "ops/speculation/ngram.h"

#include "ops/decode/reading.h"

namespace fd {
namespace {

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
                           .first_column = !has_one_buffer,
                           .bad_prompt_len = call.alarm(input_ids_len),
                           .bad_step = call.alarm(step_idx),
                           .bad_draft_count = call.alarm(draft_token_num)};

  if (call.checks_contents()) {
    NgramParams host = params;
    host.encoder = call.on_host(encoder).vector<const int32_t>();
    host.decoder = call.on_host(decoder).vector<const int32_t>();
    host.pre_ids = on_host(call, host.pre_ids);
    const auto expect_room = [&](const Arg& counts, const Arg& buffer, auto spare_columns) {
      const AnyVector values = call.on_host(counts).any_vector(kIntegers);
      for (int64_t row = 0; row < batch; ++row) {
        if (host.is_decode(row) && values.integer(row) > buffer.size(1) - spare_columns(row)) {
          counts.reject("is ", values.integer(row), " in row ", row, ", but ", buffer.name(),
                        " has ", buffer.size(1), " columns");
        }
      }
    };
    expect_room(input_ids_len, input_ids, [](int64_t) { return 0; });
    expect_room(step_idx, pre_ids,
                [&](int64_t row) { return host.pre_ids.start(row) + host.first_column; });
    expect_room(draft_token_num, draft_tokens, [](int64_t) { return 1; });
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

const RegisterOp op_2026(
    {.name = "ngram_match_2026",
     .parameters = {tensor("token_ids_all"), tensor("prompt_lens"), tensor("step_idx"),
                    tensor("draft_token_num"), tensor("draft_tokens").in_place(),
                    tensor("seq_lens_this_time").in_place(), tensor("seq_lens_encoder"),
                    tensor("seq_lens_decoder"), tensor("max_dec_len"), integer("max_ngram_size"),
                    integer("token_budget")},
     .run = run});

}  // namespace
}  // namespace fd
