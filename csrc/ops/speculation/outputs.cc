#include "ops/speculation/outputs.h"

#include "core/each.h"
#include "ops/padding/token_count.h"

namespace fd {
namespace {

OutputSpecs infer_lengths(Args args) { return {{DType::kInt32, {args[0].size(0)}}}; }

void run_lengths(Call& call) {
  const auto& [this_time, encoder, decoder] = call.args.first_of<3>();
  OutputLengthsParams params{.this_time = this_time.vector<const int32_t>()};
  params.encoder = encoder.vector<const int32_t>(at_least(params.this_time.size));
  decoder.expect(DType::kInt32);
  params.lengths = call.output().vector<int32_t>();
  call.launch(Each<OutputLengthsParams>{params});
}

const RegisterOp lengths_op({.name = "speculate_get_seq_lens_output",
                             .parameters = {tensor("seq_lens_this_time"),
                                            tensor("seq_lens_encoder"), tensor("seq_lens_decoder")},
                             .outputs = {"seq_lens_output"},
                             .infer = infer_lengths,
                             .run = run_lengths});

OutputSpecs infer_offsets(Args args) {
  const auto& [cum_offsets, token_num, lengths, width, num_tokens] = args.first_of<5>();
  return {{DType::kInt32, {num_tokens.given() ? num_tokens.integer : kUnknown}},
          {DType::kInt32, {lengths.size(0)}}};
}

void run_offsets(Call& call) {
  const auto& [cum_offsets, token_num, lengths, width, num_tokens] = call.args.first_of<5>();
  OutputOffsetsParams params{.lengths = lengths.vector<const int32_t>()};
  const int64_t batch = params.lengths.size;
  params.boundaries = {cum_offsets.vector<const int32_t>(at_least(batch)), batch,
                       width.integer_in({0, INT32_MAX})};
  const int64_t tokens = token_count(call, token_num, num_tokens);
  params.alarms = {call.alarm(cum_offsets), call.alarm(lengths), call.alarm(token_num)};

  if (call.checks_contents()) {
    Boundaries boundaries = params.boundaries;
    boundaries.cum_offsets = call.on_host(cum_offsets).vector<const int32_t>();
    const auto host_lengths = call.on_host(lengths).vector<const int32_t>();
    for (int64_t row = 0; row < batch; ++row) {
      const int64_t begin = boundaries[row], end = boundaries[row + 1];
      if (end < begin)
        cum_offsets.reject("makes row ", row, " run from token ", begin, " to ", end);
      if (host_lengths[row] < 0) lengths.reject("is ", host_lengths[row], " in row ", row);
      if (host_lengths[row] > 0 && begin + host_lengths[row] > tokens) {
        token_num.reject("is ", tokens, ", but row ", row, " ends at token ",
                         begin + host_lengths[row]);
      }
    }
  }
  params.token_offsets = call.output(tokens).vector<int32_t>();
  params.row_offsets = call.output().vector<int32_t>();
  call.launch(params);
}

const RegisterOp offsets_op({.name = "speculate_get_output_padding_offset",
                             .parameters = {tensor("output_cum_offsets_tmp"),
                                            tensor("out_token_num").or_on_cpu(),
                                            tensor("seq_lens_output"), integer("max_seq_len"),
                                            integer("num_tokens").optional()},
                             .outputs = {"output_padding_offset", "output_cum_offsets"},
                             .infer = infer_offsets,
                             .run = run_offsets});

}  // namespace
}  // namespace fd
