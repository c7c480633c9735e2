#include "ops/sampling/sample.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer_sample(Args args) { return {{DType::kInt64, {args[0].size(0)}}}; }

void run_sample(Call& call) {
  const AnyMatrix logits = read_logits(call.args.front(), call["vocab_size"]);
  call.launch(SampleParams{.logits = logits,
                           .options = read_options(call, logits.rows, logits.cols),
                           .ids = call.output().vector<int64_t>()});
}

const Op kSample{.name = "sample",
                 .parameters = sample_parameters(),
                 .outputs = {"ids"},
                 .infer = infer_sample,
                 .run = run_sample};
const RegisterOp sample(kSample), sample_buffer(with_one_buffer(kSample, "sample_from_buffer"));

OutputSpecs infer_verify(Args args) {
  const Arg& drafts = args.named("draft_ids");
  const int64_t steps = drafts.size(1) == kUnknown ? kUnknown : drafts.size(1) + 1;
  return {{DType::kInt64, {drafts.size(0), steps}}, {DType::kInt32, {drafts.size(0)}}};
}

void check_lengths(const Arg& arg, int64_t most, int64_t rows) {
  const AnyVector lengths = arg.any_vector(kIntegers);
  int64_t total = 0;
  for (int64_t sequence = 0; sequence < lengths.size; ++sequence) {
    const int64_t length = lengths.integer(sequence);
    if (!within(length, most + 1)) {
      arg.reject("must be 0 to ", most, ", one more than the drafts, got ", length, " in row ",
                 sequence);
    }
    total += length;
  }
  if (total > rows) arg.reject("sums to ", total, ", but logits has ", rows, " rows");
}

void run_verify(Call& call) {
  const Arg &drafts = call["draft_ids"], &lengths = call["seq_lens_output"];
  VerifyParams params{.logits = read_logits(call.args.front(), call["vocab_size"]),
                      .drafts = drafts.any_matrix(kIntegers, kAnySize, {0, 1 << 20})};
  params.lengths = lengths.any_vector(kIntegers, params.drafts.rows);
  if (call.checks_contents()) {
    check_lengths(call.on_host(lengths), params.drafts.cols + 1, params.logits.rows);
  }
  params.options = read_options(call, params.drafts.rows, params.logits.cols);
  params.ids = call.output().matrix<int64_t>();
  params.counts = call.output().vector<int32_t>();
  call.launch(params);
}

const Op kVerify{.name = "verify_drafts",
                 .parameters = sample_parameters({tensor("draft_ids"), tensor("seq_lens_output")}),
                 .outputs = {"ids", "counts"},
                 .infer = infer_verify,
                 .run = run_verify};
const RegisterOp verify(kVerify),
    verify_buffer(with_one_buffer(kVerify, "verify_drafts_from_buffer"));

}  // namespace
}  // namespace fd
