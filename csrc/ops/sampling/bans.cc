#include "ops/sampling/bans.h"

#include "core/call.h"
#include "core/each.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const auto& [tokens, lens, ngram_size, sequences] = args.first_of<4>();
  const int64_t listed = sequences.given() ? sequences.size(sequences.rank - 2) : 0;
  const int64_t ngrams = ngram_size.is_tensor || ngram_size.integer != 0 ? tokens.size(1) : 0;
  const bool is_known = listed != kUnknown && ngrams != kUnknown;
  return {{DType::kInt64, {tokens.size(0), is_known ? listed + ngrams : kUnknown}}};
}

AnyArray<3> read_sequences(const Arg& arg, int64_t rows) {
  if (arg.rank == 3) return arg.any_array(kIntegers, rows, kAnySize, kAnySize);
  const AnyMatrix all = arg.any_matrix(kIntegers);
  return {all.data, all.dtype, {rows, all.rows, all.cols}, {0, all.row_stride, all.col_stride}};
}

void run(Call& call) {
  const auto& [tokens, lens, ngram_size, sequences] = call.args.first_of<4>();
  BansParams params{.tokens = tokens.any_matrix(kIntegers)};
  const int64_t rows = params.tokens.rows;
  const auto read = [&](const Arg& arg, Extent range, Bounds& bounds) {
    const PerRow<int64_t> values = arg.per_row_integer(rows);
    if (arg.is_tensor) {
      bounds = call.expect_values(arg, rows, range);
    } else {
      arg.integer_in(range);
    }
    return values;
  };
  params.lengths = read(lens, {0, params.tokens.cols}, params.length_bounds);
  params.ngram_sizes = read(ngram_size, at_least(0), params.ngram_bounds);
  params.sequences = read_sequences(sequences, rows);
  params.out = call.output().matrix<int64_t>();
  call.launch(Each<BansParams>{params});
}

const RegisterOp op({.name = "banned_next_ids",
                     .parameters = {tensor("token_ids"), per_row(integer("lens")),
                                    per_row(integer("no_repeat_ngram_size")),
                                    tensor("bad_sequences").optional()},
                     .outputs = {"ids"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
