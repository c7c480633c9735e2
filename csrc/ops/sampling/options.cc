#include "ops/sampling/options.h"

#include "core/call.h"

namespace fd {
namespace {

PerRow<float> read_real(const Arg& arg, int64_t rows, RealRange range) {
  if (!arg.is_tensor && !range.has(arg.real)) {
    arg.reject("must be ", range.description, ", got ", arg.real);
  }
  return arg.per_row_real(rows);
}

}  // namespace

std::vector<Parameter> sample_parameters(std::initializer_list<Parameter> more) {
  std::vector<Parameter> parameters = {tensor("logits"),
                                       per_row(real("temperature")),
                                       per_row(integer("top_k")),
                                       per_row(real("top_p")),
                                       per_row(real("min_p")),
                                       per_row(integer("seed")).optional(),
                                       per_row(integer("position")),
                                       per_row(real("repetition_penalty")),
                                       per_row(real("frequency_penalty")),
                                       per_row(real("presence_penalty")),
                                       tensor("prompt_ids").optional(),
                                       tensor("output_ids").optional(),
                                       tensor("bias_ids").optional(),
                                       tensor("bias_values").optional(),
                                       tensor("bitmask").optional(),
                                       integer("vocab_size").optional()};
  parameters.insert(parameters.end(), more);
  return parameters;
}

Op with_one_buffer(Op op, const char* name) {
  op.name = name;
  op.parameters.insert(op.parameters.end(), {tensor("token_ids"), per_row(integer("prompt_lens")),
                                             per_row(integer("output_lens"))});
  return op;
}

AnyMatrix read_logits(const Arg& logits, const Arg& vocab_size) {
  if (!vocab_size.given()) return logits.any_matrix(kFloats, kAnySize, {1, kMaxVocab});
  AnyMatrix matrix = logits.any_matrix(kFloats, kAnySize, at_least(1));
  matrix.cols = vocab_size.integer_in({1, lesser<int64_t>(matrix.cols, kMaxVocab)});
  return matrix;
}

SampleOptions read_options(Call& call, int64_t rows, int64_t vocab_size) {
  const auto& [logits, temperature, top_k, top_p, min_p, seed, position, repetition, frequency,
               presence, prompt_ids, output_ids, bias_ids, bias_values, bitmask] =
      call.args.first_of<15>();
  if (!position.is_tensor) position.integer_in(at_least(0));
  if (bias_ids.given() != bias_values.given()) {
    fail(ErrorKind::kValue, "bias_ids and bias_values must be given together");
  }
  constexpr Extent kListLength(0, 1 << 30);  // counts have 32 bits
  SampleOptions options{
      .vocab_size = static_cast<int>(vocab_size),
      .reals = {read_real(temperature, rows, temperatures()), read_real(top_p, rows, fractions()),
                read_real(min_p, rows, fractions()), read_real(repetition, rows, divisors()),
                read_real(frequency, rows, offsets()), read_real(presence, rows, offsets())},
      .integers = {top_k.per_row_integer(rows), seed.per_row_integer(rows),
                   position.per_row_integer(rows)},
      .rows_share_seed = !seed.is_tensor || seed.rank == 0,
      .prompt_ids = prompt_ids.any_matrix(kIntegers, rows, kListLength),
      .output_ids = output_ids.any_matrix(kIntegers, rows, kListLength),
      .bias_ids = bias_ids.any_matrix(kIntegers, rows, kListLength),
      .bias_values = bias_values.any_matrix(kNumbers, rows, bias_ids.size(1)),
      .bitmask = bitmask.matrix<const int32_t>(
          rows,
          {ceil_div<int64_t>(vocab_size, 32), ceil_div(greater(vocab_size, logits.size(1)), 32)})};
  if (call.args.has("token_ids")) {
    if (prompt_ids.given() || output_ids.given()) {
      call["token_ids"].reject("takes the place of prompt_ids and output_ids");
    }
    options.has_one_buffer = true;
    options.prompt_ids = call["token_ids"].any_matrix(kIntegers, rows, kListLength);
    int64_t room = options.prompt_ids.cols;
    for (const int i : {0, 1}) {
      const Arg& lengths = call[i == 0 ? "prompt_lens" : "output_lens"];
      if (!lengths.is_tensor) room -= lengths.integer_in({0, room});
      options.integers[3 + i] = lengths.per_row_integer(rows);
    }
  }
  if (!seed.given()) options.shared_seed() = call.random_seed();
  return options;
}

}  // namespace fd
