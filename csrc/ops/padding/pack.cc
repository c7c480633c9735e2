#include "ops/padding/pack.h"

#include "ops/padding/token_count.h"

namespace fd {
namespace {

// Both ops' arguments under one set of names. The plain op has no drafts and no encoder lengths.
struct PackArgs {
  const Arg &input_ids, &cum_offsets, &token_num, &this_time, &num_tokens;
  const Arg *draft_tokens = nullptr, *encoder = nullptr;
};

PackArgs plain(Args args) { return {args[0], args[1], args[2], args[3], args[4]}; }

PackArgs speculative(Args args) {
  return {args[0], args[2], args[3], args[4], args[6], &args[1], &args[5]};
}

template <PackArgs (*kName)(Args)>
OutputSpecs infer(Args unnamed) {
  const PackArgs args = kName(unnamed);
  const int64_t tokens = args.num_tokens.given() ? args.num_tokens.integer : kUnknown;
  const int64_t batch = args.this_time.size(0);
  const OutputSpec boundaries = {DType::kInt32, {batch == kUnknown ? kUnknown : batch + 1}};
  return {{DType::kInt64, {tokens}}, {DType::kInt32, {tokens}}, boundaries, boundaries};
}

void check_contents(Call& call, const PackArgs& args, PackParams params, int64_t tokens) {
  params.boundaries.cum_offsets = call.on_host(args.cum_offsets).vector<const int32_t>();
  params.this_time = call.on_host(args.this_time).vector<const int32_t>();
  if (args.encoder) params.encoder = call.on_host(*args.encoder).vector<const int32_t>();

  for (int64_t row = 0; row < params.boundaries.batch; ++row) {
    const int64_t begin = params.boundaries[row], end = params.boundaries[row + 1];
    const int64_t length = params.this_time[row];
    if (end < begin || end > INT32_MAX) {
      args.cum_offsets.reject("makes row ", row, " run from token ", begin, " to ", end);
    }
    if (length < 0 || (length > params.input_ids.cols && !params.reads_drafts(row))) {
      args.this_time.reject("is ", length, " in row ", row, ", but input_ids has ",
                            params.input_ids.cols, " columns");
    }
    if (length > 0 && begin + length > tokens) {
      args.token_num.reject("is ", tokens, ", but row ", row, " ends at token ", begin + length);
    }
  }
}

template <PackArgs (*kName)(Args)>
void run(Call& call) {
  const PackArgs args = kName(call.args);
  PackParams params{.this_time = args.this_time.vector<const int32_t>()};
  const Extent rows = at_least(params.this_time.size);
  params.input_ids = args.input_ids.matrix<const int64_t>(rows);
  params.boundaries = {args.cum_offsets.vector<const int32_t>(rows), params.this_time.size,
                       params.input_ids.cols};
  if (args.draft_tokens) {
    params.draft_tokens = args.draft_tokens->matrix<const int64_t>(rows);
    params.encoder = args.encoder->vector<const int32_t>(rows);
  }
  const int64_t tokens = token_count(call, args.token_num, args.num_tokens);
  params.checked_rows = params.this_time.size;
  params.allows_long_drafts = true;
  params.alarms = {call.alarm(args.cum_offsets), call.alarm(args.this_time),
                   call.alarm(args.token_num)};
  if (call.checks_contents()) check_contents(call, args, params, tokens);

  params.packed_ids = call.output(tokens).vector<int64_t>();
  params.batch_ids = call.output(tokens).vector<int32_t>();
  params.cu_seqlens_q = call.output().vector<int32_t>();
  params.cu_seqlens_k = call.output().vector<int32_t>();
  call.launch(params);
}

const std::vector<const char*> kOutputs = {"x_remove_padding", "batch_id_per_token", "cu_seqlens_q",
                                           "cu_seqlens_k"};

const RegisterOp plain_op(
    {.name = "get_padding_offset",
     .parameters = {tensor("input_ids"), tensor("cum_offsets"), tensor("token_num").or_on_cpu(),
                    tensor("seq_lens_this_time"), integer("num_tokens").optional()},
     .outputs = kOutputs,
     .infer = infer<plain>,
     .run = run<plain>});

const RegisterOp speculative_op(
    {.name = "speculate_get_padding_offset",
     .parameters = {tensor("input_ids"), tensor("draft_tokens"), tensor("cum_offsets"),
                    tensor("token_num").or_on_cpu(), tensor("seq_lens_this_time"),
                    tensor("seq_lens_encoder"), integer("num_tokens").optional()},
     .outputs = kOutputs,
     .infer = infer<speculative>,
     .run = run<speculative>});

}  // namespace
}  // namespace fd
