#include "ops/speculation/ngram.h"

#include "core/call.h"

namespace fd {
namespace {

void run(Call& call) {
  const auto& [input_ids, input_ids_len, pre_ids, step_idx, draft_token_num, draft_tokens,
               this_time, encoder, decoder, max_dec_len, max_ngram_size, budget] =
      call.args.first_of<12>();
  const int64_t batch = this_time.vector<int32_t>().size;
  const Extent rows = at_least(batch);
  const NgramParams params{.input_ids = input_ids.matrix<const int64_t>(rows),
                           .pre_ids = pre_ids.matrix<const int64_t>(rows),
                           .input_ids_len = input_ids_len.vector<const int64_t>(rows),
                           .step_idx = step_idx.vector<const int64_t>(rows),
                           .max_dec_len = max_dec_len.vector<const int64_t>(rows),
                           .draft_token_num = draft_token_num.vector<const int32_t>(rows),
                           .encoder = encoder.vector<const int32_t>(rows),
                           .decoder = decoder.vector<const int32_t>(rows),
                           .draft_tokens = draft_tokens.matrix<int64_t>(rows),
                           .this_time = this_time.vector<int32_t>(),
                           .max_ngram_size = max_ngram_size.integer_in({0, kLongestNgram}),
                           .budget = budget.integer_in({0, INT32_MAX})};

  if (call.checks_contents()) {
    NgramParams host = params;
    host.encoder = call.on_host(encoder).vector<const int32_t>();
    host.decoder = call.on_host(decoder).vector<const int32_t>();
    const auto expect_room = [&](const Arg& counts, int64_t spare_columns, const Arg& buffer) {
      const AnyVector values = call.on_host(counts).any_vector(kIntegers);
      for (int64_t row = 0; row < batch; ++row) {
        if (host.is_decode(row) && values.integer(row) > buffer.size(1) - spare_columns) {
          counts.reject("is ", values.integer(row), " in row ", row, ", but ", buffer.name(),
                        " has ", buffer.size(1), " columns");
        }
      }
    };
    expect_room(input_ids_len, 0, input_ids);
    expect_room(step_idx, 1, pre_ids);
    expect_room(draft_token_num, 1, draft_tokens);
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

}  // namespace
}  // namespace fd
