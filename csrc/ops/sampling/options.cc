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

// A list for each row, or one for all of them, as [N] or [1, N].
AnyMatrix read_lists(const Arg& arg, DTypes dtypes, int64_t rows, Extent length) {
  if (arg.rank != 1 && arg.size(0) != 1) return arg.any_matrix(dtypes, rows, length);
  arg.rank == 1 ? arg.expect(dtypes, {length}) : arg.expect(dtypes, {1, length});
  const int last = arg.rank - 1;
  return {static_cast<char*>(arg.data), arg.dtype, rows, arg.sizes[last], 0, arg.strides[last]};
}

AnyMatrix read_bias_values(const Arg& arg, int64_t rows, int64_t length) {
  if (!arg.is_tensor || arg.rank > 0) return read_lists(arg, kNumbers, rows, length);
  arg.expect(kNumbers);
  return {static_cast<char*>(arg.data), arg.dtype, rows, length, 0, 0};
}

}  // namespace

std::vector<Parameter> sample_parameters(const char* buffer_form,
                                         std::initializer_list<Parameter> more) {
  std::vector<Parameter> parameters = {tensor("logits"),
                                       per_row(real("temperature")),
                                       per_row(integer("top_k")).optional(),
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
  parameters.insert(parameters.end(),
                    {tensor("token_ids").starts_form(buffer_form), per_row(integer("prompt_lens")),
                     per_row(integer("output_lens"))});
  return parameters;
}

AnyMatrix read_logits(const Arg& logits, const Arg& vocab_size) {
  if (!vocab_size.given()) return logits.any_matrix(kFloats, kAnySize, {1, kMaxVocab});
  AnyMatrix matrix = logits.any_matrix(kFloats, kAnySize, at_least(1));
  matrix.cols = vocab_size.integer_in({1, lesser<int64_t>(matrix.cols, kMaxVocab)});
  return matrix;
}

SampleOptions read_options(Call& call, int64_t rows, int64_t vocab_size, const Arg* mask) {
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
      .bias_ids = read_lists(bias_ids, kIntegers, rows, kListLength)};
  options.bias_values = read_bias_values(bias_values, rows, options.bias_ids.cols);
  if (bitmask.given()) {
    const Extent words(1, ceil_div(greater(vocab_size, logits.size(1)), 32));
    options.bitmask =
        read_lists(mask ? *mask : bitmask, DType::kInt32, rows, words).as<const int32_t>();
    // A mask that is sized for the tokenizer bans the rest of a wider head.
    options.vocab_size = static_cast<int>(lesser(vocab_size, 32 * options.bitmask.cols));
  }
  if (call.args.or_none("token_ids").given()) {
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
  if (!seed.given()) options.seed() = call.random_seed();
  return options;
}

SampleOptions plain_options(const AnyMatrix& logits, const Arg& temperature) {
  const PerRow<float> zero{}, one{.scalar = 1};
  const auto given =
      temperature.given() ? read_real(temperature, logits.rows, temperatures()) : one;
  return {.vocab_size = static_cast<int>(logits.cols),
          .reals = {given, one, zero, one, zero, zero}};
}

}  // namespace fd
