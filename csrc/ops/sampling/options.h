// The arguments that `sample` and its relatives share.
#pragma once

#include "core/op.h"
#include "ops/sampling/draw.h"

namespace fd {

struct RealRange {
  float min, max;
  const char* description;

  FD_SHARED bool has(float value) const { return value >= min && value <= max; }
};

FD_SHARED RealRange temperatures() { return {0, kLargestFloat, "finite and 0 or more"}; }
FD_SHARED RealRange fractions() { return {0, 1, "from 0 to 1"}; }
FD_SHARED RealRange divisors() { return {0x1p-149f, kLargestFloat, "finite and more than 0"}; }
FD_SHARED RealRange offsets() { return {-kLargestFloat, kLargestFloat, "finite"}; }

struct SampleOptions {
  int vocab_size;               // less than the logits have, if the mask ends sooner
  PerRow<float> reals[6];       // temperature, top_p, min_p, and the three penalties
  PerRow<int64_t> integers[5];  // top_k, seed, position, and the lengths of prompt and output
  bool rows_share_seed;
  bool has_one_buffer;  // then prompt_ids holds the output too, and the lengths say where
  AnyMatrix prompt_ids, output_ids, bias_ids, bias_values;
  Matrix<const int32_t> bitmask;

  int64_t num_edited_ids() const { return prompt_ids.cols + output_ids.cols + bias_ids.cols; }

  FD_SHARED const PerRow<int64_t>& top_k() const { return integers[0]; }
  FD_SHARED PerRow<int64_t>& seed() { return integers[1]; }
  FD_SHARED const PerRow<int64_t>& seed() const { return integers[1]; }

  // The options for a sequence's next token after `drafts`. Returns false if any is out of range.
  template <class Row>
  FD_TWIN bool read(const Row& row, int64_t sequence, AnyVector drafts, DrawOptions& draw,
                    Edits& edits) const {
    float own_reals[6];
    int64_t own_integers[5];
    row.look_up(reals, sequence, own_reals);
    row.look_up(integers, sequence, own_integers);
    const auto [temperature, top_p, min_p, repetition, frequency, presence] = own_reals;
    const auto [k, seed, first_position, prompt_len, output_len] = own_integers;
    draw = {temperature, top_p, min_p, within(k, vocab_size) ? static_cast<int>(k) : 0,
            Clocks{static_cast<uint64_t>(seed), static_cast<uint64_t>(first_position) + drafts.size,
                   rows_share_seed ? static_cast<uint32_t>(sequence) : 0}};
    edits = {.bitmask = bitmask[sequence],
             .bias_ids = bias_ids[sequence],
             .bias_values = bias_values[sequence],
             .repetition = repetition,
             .frequency = frequency,
             .presence = presence};
    AnyVector prompt = prompt_ids[sequence], output = output_ids[sequence];
    if (has_one_buffer) {
      const int64_t first = clamped(prompt_len, prompt.size);
      output = prompt.slice(first, clamped(output_len, prompt.size - first));
      prompt.size = first;
    }
    // A history that no penalty uses is not read.
    if (edits.repetition != 1) edits.prompt_ids = prompt;
    if (edits.repetition != 1 || edits.frequency != 0 || edits.presence != 0) {
      edits.output_ids = output;
      edits.draft_ids = drafts;
    }
    const bool fits = !has_one_buffer || (prompt.size == prompt_len && output.size == output_len);
    return fits && first_position >= 0 && temperatures().has(draw.temperature) &&
           fractions().has(draw.top_p) && fractions().has(draw.min_p) &&
           divisors().has(edits.repetition) && offsets().has(edits.frequency) &&
           offsets().has(edits.presence);
  }
};

// The logits, the options, `more`, and in the form `buffer_form` the history as one buffer.
std::vector<Parameter> sample_parameters(const char* buffer_form,
                                         std::initializer_list<Parameter> more = {});

// The columns of `logits` that are tokens.
AnyMatrix read_logits(const Arg& logits, const Arg& vocab_size);

// Checks the options of a call with sample_parameters(), and draws the seed if there is none.
// `mask`, if given, is a view of the call's bitmask to take in its place.
SampleOptions read_options(Call& call, int64_t rows, int64_t vocab_size, const Arg* mask = nullptr);

// Options that change nothing but the temperature, which may be absent too.
SampleOptions plain_options(const AnyMatrix& logits, const Arg& temperature);

}  // namespace fd
