#include "ops/sampling/logprobs.h"

#include "core/call.h"

namespace fd {
namespace {

// A vector is one column.
AnyMatrix as_columns(const Arg& arg, DTypes dtypes, int64_t rows) {
  if (arg.rank != 1) return arg.any_matrix(dtypes, rows);
  const AnyVector column = arg.any_vector(dtypes, rows);
  return {column.data, column.dtype, rows, 1, column.stride};
}

void take_scores(Call& call, LogprobsParams& params) {
  params.logprob = as_columns(call.output(), DType::kFloat32, params.logits.rows).as<float>();
  params.rank = as_columns(call.output(), DType::kInt64, params.logits.rows).as<int64_t>();
}

OutputSpecs infer_tokens(Args args) {
  return {{DType::kFloat32, args[1].shape()}, {DType::kInt64, args[1].shape()}};
}

void run_tokens(Call& call) {
  LogprobsParams params{.logits = read_logits(call["logits"], call["vocab_size"])};
  params.ids = as_columns(call["ids"], kIntegers, params.logits.rows);
  params.options = plain_options(params.logits, call.args.or_none("temperature"));
  take_scores(call, params);
  call.launch(params);
}

const RegisterOp tokens({.name = "token_logprobs",
                         .parameters = {tensor("logits"), tensor("ids"),
                                        per_row(real("temperature")),
                                        integer("vocab_size").optional()},
                         .outputs = {"logprob", "rank"},
                         .infer = infer_tokens,
                         .run = run_tokens});

OutputSpecs infer_sampled(Args args) {
  const int64_t rows = args[0].size(0), count = args.named("num_logprobs").integer;
  return {{DType::kFloat32, {rows}},
          {DType::kInt64, {rows}},
          {DType::kInt64, {rows, count}},
          {DType::kFloat32, {rows, count}}};
}

void run_sampled(Call& call) {
  call["num_logprobs"].integer_in({0, kMostRanked});
  const bool is_processed = call.args.has("top_p");
  LogprobsParams params{.logits = read_logits(call["logits"], call["vocab_size"]),
                        .infinity_wins = is_processed,
                        .for_padding = kNan};
  call["ids"].expect(DType::kInt64, {params.logits.rows});
  params.ids = as_columns(call["ids"], DType::kInt64, params.logits.rows);
  params.options = is_processed ? read_options(call, params.logits.rows, params.logits.cols)
                                : plain_options(params.logits, call.args.or_none("temperature"));
  params.logits.cols = params.options.vocab_size;
  take_scores(call, params);
  params.top_ids = call.output().matrix<int64_t>();
  params.top_logprobs = call.output().matrix<float>();
  call.launch(params);
}

// The second half of sample_with_logprobs.
Op sampled(const char* name, std::vector<Parameter> parameters) {
  return {
      name, parameters, {"logprob", "rank", "top_ids", "top_logprobs"}, infer_sampled, run_sampled};
}

const RegisterOp raw(sampled("logprobs", {tensor("logits"), tensor("ids"), integer("num_logprobs"),
                                          integer("vocab_size").optional()}));
const RegisterOp processed(sampled("processed_logprobs",
                                   sample_parameters("processed_logprobs_from_buffer",
                                                     {tensor("ids"), integer("num_logprobs")})));

}  // namespace
}  // namespace fd
