// The forms of packing that sum the rows' lengths themselves, and are told the number of tokens.
#include "core/call.h"
#include "core/each.h"
#include "ops/padding/pack.h"

namespace fd {
namespace {

int64_t times(int64_t a, int64_t b) { return a == kUnknown || b == kUnknown ? kUnknown : a * b; }

OutputSpecs infer_pack(Args args) {
  const int64_t tokens = args.named("token_num").integer;
  const int64_t batch = args.named("seq_lens_this_time").size(0);
  const OutputSpec starts = {DType::kInt32, {batch == kUnknown ? kUnknown : batch + 1}};
  return {{DType::kInt64, {tokens}}, {DType::kInt32, {tokens}}, starts, starts};
}

OutputSpecs infer_speculative(Args args) {
  OutputSpecs specs = infer_pack(args);
  const int64_t slots =
      times(args.named("seq_lens_this_time").size(0), args.named("draft_tokens").size(1));
  specs.insert(specs.end(), {specs.back(), {DType::kInt32, {slots}}, {DType::kInt32, {1}}});
  return specs;
}

void check_contents(Call& call, PackParams params, int64_t tokens) {
  const Arg& this_time = call["seq_lens_this_time"];
  params.this_time = call.on_host(this_time).vector<const int32_t>();
  if (params.encoder.size > 0)
    params.encoder = call.on_host(call["seq_lens_encoder"]).vector<const int32_t>();
  int64_t total = 0;
  for (int64_t row = 0; row < params.this_time.size; ++row) {
    const Arg& source = call[params.reads_drafts(row) ? "draft_tokens" : "input_ids"];
    if (!within(params.this_time[row], source.size(1) + 1)) {
      this_time.reject("is ", params.this_time[row], " in row ", row, ", but ", source.name(),
                       " has ", source.size(1), " columns");
    }
    total += params.this_time[row];
  }
  if (total > tokens) call["token_num"].reject("is ", tokens, ", but the rows have ", total);
}

// Returns how to sum the lengths.
StartsParams pack(Call& call) {
  constexpr int64_t kSpareId = 2;  // FastDeploy's, which any vocabulary has
  const auto this_time = call["seq_lens_this_time"].vector<const int32_t>();
  const Extent rows = at_least(this_time.size);
  PackParams params{.input_ids = call["input_ids"].matrix<const int64_t>(rows),
                    .this_time = this_time,
                    .spare_id = kSpareId,
                    .spare_row = -1};
  if (call["draft_tokens"].given()) {
    const Arg& encoder = call["seq_lens_encoder"];
    if (!encoder.given()) encoder.reject("must be given with draft_tokens");
    params.draft_tokens = call["draft_tokens"].matrix<const int64_t>(rows);
    params.encoder = encoder.vector<const int32_t>(rows);
  }
  const auto decoder = call.args.or_none("seq_lens_decoder").vector<const int32_t>(rows);
  const int64_t tokens = call["token_num"].integer_in({0, INT32_MAX});
  if (tokens > 0) {
    if (call.checks_contents()) check_contents(call, params, tokens);
    params.checked_rows = this_time.size;
    params.alarms = {.bad_length = call.alarm(call["seq_lens_this_time"]),
                     .bad_count = call.alarm(call["token_num"])};
  }

  params.packed_ids = call.output().vector<int64_t>();
  params.batch_ids = call.output().vector<int32_t>();
  const StartsParams sums{.this_time = this_time,
                          .most = tokens,
                          .starts = call.output().vector<int32_t>(),
                          .copy = call.output().vector<int32_t>()};
  call.launch(sums);
  params.boundaries = Boundaries::from_starts({sums.starts.data, sums.starts.size}, this_time.size);
  call.launch(params);
  if (decoder.size > 0 && tokens > 0) {
    call.launch(StartsParams{
        .this_time = this_time, .decoder = decoder, .most = INT32_MAX, .starts = sums.copy});
  }
  return sums;
}

void run_speculative(Call& call) {
  StartsParams sums = pack(call);
  sums.encoder = call["seq_lens_encoder"].vector<const int32_t>();
  sums.starts = call.output().vector<int32_t>();
  sums.copy = {};
  const HoldersParams holders{
      Boundaries::from_starts({sums.starts.data, sums.starts.size}, sums.this_time.size),
      call.output().vector<int32_t>(), call.output().vector<int32_t>()};
  call.launch(sums);
  call.launch(Each<HoldersParams>{holders});
}

const RegisterOp plain_op({.name = "get_padding_offset_2026",
                           .parameters = {tensor("input_ids"), tensor("seq_lens_this_time"),
                                          tensor("draft_tokens").optional(),
                                          tensor("seq_lens_encoder").optional(),
                                          integer("token_num")},
                           .outputs = {"ids", "batch_id_per_token", "cu_seqlens_q", "cu_seqlens_k"},
                           .infer = infer_pack,
                           .run = [](Call& call) { pack(call); }});

const RegisterOp op_with_past(
    {.name = "get_padding_offset_with_past",
     .parameters = {tensor("input_ids"), tensor("seq_lens_this_time"),
                    tensor("draft_tokens").optional(), tensor("seq_lens_encoder").optional(),
                    tensor("seq_lens_decoder").optional(), integer("token_num")},
     .outputs = {"ids", "batch_id_per_token", "cu_seqlens_q", "cu_seqlens_k"},
     .infer = infer_pack,
     .run = [](Call& call) { pack(call); }});

const RegisterOp speculative_op(
    {.name = "speculate_pre_process",
     .parameters = {tensor("input_ids"), tensor("seq_lens_this_time"), tensor("draft_tokens"),
                    tensor("seq_lens_encoder"), integer("token_num")},
     .outputs = {"ids", "batch_id_per_token", "cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_q_output",
                 "batch_id_per_token_output", "real_output_token_num"},
     .infer = infer_speculative,
     .run = run_speculative});

}  // namespace
}  // namespace fd
