#include "ops/padding/rebuild.h"

#include "core/call.h"

namespace fd {
namespace {

// Both forms start with the same five arguments, and then say where output rows lie.
bool goes_by_sequence(Args args) { return args.has("cu_seqlens_q_output"); }

OutputSpecs infer(Args args) {
  const auto& [packed, cu_seqlens, this_time, decoder, encoder, offsets] = args.first_of<6>();
  const Arg& num_tokens = args.or_none("num_tokens");
  int64_t rows = cu_seqlens.size(0) == kUnknown ? kUnknown : cu_seqlens.size(0) - 1;
  if (offsets.given()) rows = num_tokens.given() ? num_tokens.integer : kUnknown;
  if (offsets.given() && goes_by_sequence(args)) rows = offsets.size(0);
  return {{packed.dtype, {rows, packed.size(1)}}};
}

// `place` puts each tensor where it is to be read: on its own device, or on the host.
template <class Place>
RebuildIndex make_index(Args args, Place place) {
  const auto& [packed, cu_seqlens, this_time, decoder, encoder, offsets] = args.first_of<6>();
  const Arg& max_input_length = args.or_none("max_input_length");
  const auto lengths = [&](const Arg& arg, Extent size) {
    return Arg(place(arg)).vector<const int32_t>(size);
  };
  const auto boundaries = lengths(cu_seqlens, at_least(1));
  const Extent batch = at_least(boundaries.size - 1);
  return {.cu_seqlens = boundaries,
          .this_time = lengths(this_time, batch),
          .decoder = lengths(decoder, batch),
          .encoder = lengths(encoder, batch),
          .offsets = lengths(offsets, kAnySize),
          .has_offsets = offsets.given(),
          .max_input_length = offsets.given() && !goes_by_sequence(args)
                                  ? max_input_length.integer_in(at_least(1))
                                  : max_input_length.integer,
          .first_rows = lengths(args.or_none("cu_seqlens_q_output"), at_least(boundaries.size))};
}

int64_t count_output_rows(Call& call, RebuildIndex index) {
  const auto& [packed, cu_seqlens, this_time, decoder, encoder] = call.args.first_of<5>();
  index.encoder = call.on_host(encoder).vector<const int32_t>();
  int64_t skipped = 0;
  for (int64_t sequence = 0; sequence < index.batch(); ++sequence)
    skipped += index.skipped(sequence);
  if (skipped > packed.size(0)) {
    encoder.reject("skips ", skipped, " prompt tokens, but tmp_out has ", packed.size(0), " rows");
  }
  return packed.size(0) - skipped;
}

[[noreturn]] void refuse_cum_offsets() {
  fail(ErrorKind::kType, "argument 2 holds cum_offsets [B], but must be cu_seqlens_q [B + 1]");
}

void check_contents(Call& call, int64_t rows, int64_t first_token_rows) {
  const auto& [packed, cu_seqlens, this_time, decoder, encoder, offsets] = call.args.first_of<6>();
  const RebuildIndex index =
      make_index(call.args, [&](const Arg& arg) { return call.on_host(arg); });
  if (index.holds_cum_offsets(packed.size(0))) refuse_cum_offsets();
  const auto check_source = [&](int64_t source, const char* output, int64_t row) {
    if (source == RebuildIndex::kNoSequence) {
      offsets.reject("sends output row ", row, " outside the ", index.batch(), " sequences");
    }
    if (source != RebuildIndex::kIdle && !within(source, packed.size(0))) {
      cu_seqlens.reject("and seq_lens_encoder select packed row ", source, " for ", output, " row ",
                        row, ", but tmp_out has ", packed.size(0), " rows");
    }
  };
  for (int64_t row = 0; row < rows; ++row) check_source(index.source(row), "output", row);
  for (int64_t row = 0; row < first_token_rows; ++row) {
    check_source(index.first_token_source(row), "first_token_out", row);
  }
}

void run(Call& call) {
  const auto& [packed, cu_seqlens, this_time, decoder, encoder, offsets] = call.args.first_of<6>();
  const Arg &first_token_out = call["first_token_out"],
            &num_tokens = call.args.or_none("num_tokens");
  RebuildParams params{.index = make_index(call.args, [](const Arg& arg) { return arg; }),
                       .packed = packed.any_matrix(kFloats),
                       .bad_boundary = call.alarm(cu_seqlens),
                       .bad_offset = call.alarm(offsets)};
  int64_t rows = params.index.batch();
  // Those of one row look like an empty batch, for which no kernel would run to report them.
  if (!goes_by_sequence(call.args) && rows == 0 && this_time.numel() > 0 && packed.size(0) > 0)
    refuse_cum_offsets();
  if (offsets.given()) {
    if (first_token_out.given() && call["enable_logprob"].integer) {
      params.first_token_out =
          first_token_out.any_matrix(packed.dtype, at_least(rows), packed.size(1));
      params.first_token_out.rows = rows;
    }
    if (goes_by_sequence(call.args)) {
      const Arg& first_rows = call["cu_seqlens_q_output"];
      if (!first_rows.given()) first_rows.reject("must be given with ", offsets.name());
      rows = params.index.offsets.size;
    } else {
      rows = num_tokens.given() ? num_tokens.integer_in(at_least(0))
                                : count_output_rows(call, params.index);
    }
    offsets.any_vector(DType::kInt32, at_least(rows));
  }
  if (call.checks_contents()) check_contents(call, rows, params.first_token_out.rows);
  params.out = call.output(rows).any_matrix(kFloats);
  call.launch(params);
}

const RegisterOp op(
    {.name = "rebuild_padding",
     .parameters = {tensor("tmp_out"), tensor("cu_seqlens_q"), tensor("seq_len_this_time"),
                    tensor("seq_lens_decoder"), tensor("seq_lens_encoder"),
                    tensor("output_padding_offset").optional(),
                    tensor("first_token_out").optional().in_place(), integer("max_input_length"),
                    flag("enable_logprob"), integer("num_tokens").optional()},
     .outputs = {"out"},
     .infer = infer,
     .run = run});

const RegisterOp op_2026(
    {.name = "rebuild_padding_2026",
     .parameters = {tensor("tmp_out"), tensor("cu_seqlens_q"), tensor("seq_len_this_time"),
                    tensor("seq_lens_decoder"), tensor("seq_lens_encoder"),
                    tensor("batch_id_per_token_output").optional(),
                    tensor("cu_seqlens_q_output").optional(),
                    tensor("first_token_out").optional().in_place(), flag("enable_logprob")},
     .outputs = {"out"},
     .infer = infer,
     .run = run});

}  // namespace
}  // namespace fd
