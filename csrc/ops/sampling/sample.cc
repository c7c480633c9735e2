#include "ops/sampling/sample.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer_sample(Args args) { return {{DType::kInt64, {args[0].size(0)}}}; }

void run_sample(Call& call) {
  SampleParams params{.logits = read_logits(call.args.front(), call["vocab_size"])};
  params.options = read_options(call, params.logits.rows, params.logits.cols);
  params.logits.cols = params.options.vocab_size;
  params.ids = call.output().vector<int64_t>();
  call.launch(params);
}

const RegisterOp sample({.name = "sample",
                         .parameters = sample_parameters("sample_from_buffer"),
                         .outputs = {"ids"},
                         .infer = infer_sample,
                         .run = run_sample});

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

// Besides `sample`'s forms, the mask may have a row for each position: as [B, K + 1, W], or beside
// the logits as [R, W]. Returns a view that has one row for each sequence, and sets the stride
// that leads from there.
Arg first_masks(Arg mask, VerifyParams& params) {
  const int64_t batch = params.drafts.rows, rows = params.logits.rows;
  if (mask.rank == 3) {
    mask.expect(DType::kInt32, {batch, params.drafts.cols + 1, kAnySize});
    params.mask_stride = mask.strides[1];
    mask.rank = 2, mask.sizes[1] = mask.sizes[2], mask.strides[1] = mask.strides[2];
  } else if (mask.rank == 2 && mask.sizes[0] == rows && rows != batch) {
    params.mask_stride = std::exchange(mask.strides[0], 0);
    params.masks_follow_logits = true;
    mask.sizes[0] = batch;
  }
  return mask;
}

void run_verify(Call& call) {
  const Arg &drafts = call["draft_ids"], &lengths = call["seq_lens_output"];
  VerifyParams params{.logits = read_logits(call.args.front(), call["vocab_size"]),
                      .drafts = drafts.any_matrix(kIntegers, kAnySize, {0, 1 << 20})};
  params.lengths = lengths.any_vector(kIntegers, params.drafts.rows);
  params.bad_length = call.alarm(lengths);
  if (call.checks_contents()) {
    check_lengths(call.on_host(lengths), params.drafts.cols + 1, params.logits.rows);
  }
  const Arg mask = first_masks(call["bitmask"], params);
  params.options = read_options(call, params.drafts.rows, params.logits.cols, &mask);
  params.logits.cols = params.options.vocab_size;
  params.ids = call.output().matrix<int64_t>();
  params.counts = call.output().vector<int32_t>();
  call.launch(params);
}

const RegisterOp verify({.name = "verify_drafts",
                         .parameters = sample_parameters("verify_drafts_from_buffer",
                                                         {tensor("draft_ids"),
                                                          tensor("seq_lens_output")}),
                         .outputs = {"ids", "counts"},
                         .infer = infer_verify,
                         .run = run_verify});

}  // namespace
}  // namespace fd
