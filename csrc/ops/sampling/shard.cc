#include "ops/sampling/shard.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const auto& [vocab_size, vocab_start, num_keys, top_keys, messages, num_ranks] = last_of<6>(args);
  return {
      {DType::kInt64,
       {args[0].size(0),
        1 + (top_keys.given() ? kAnswerSize : lesser<int64_t>(num_keys.integer, kMostRanked))}}};
}

void run(Call& call) {
  const auto& [vocab_size, vocab_start, num_keys, top_keys, messages, num_ranks] =
      last_of<6>(call.args);
  AnyMatrix logits = call.args[0].any_matrix(kFloats);
  const int64_t vocab = vocab_size.integer_in({1, kMaxVocab});
  // The last shards of a padded head reach past the vocabulary.
  const int64_t start = lesser(vocab_start.integer_in(at_least(0)), vocab);
  logits.cols = lesser(logits.cols, vocab - start);
  num_keys.integer_in({1, kMostRanked});
  call.launch(ShardParams{.logits = logits,
                          .options = read_options(call, logits.rows, vocab),
                          .vocab_start = static_cast<int>(start),
                          .top_keys = top_keys.matrix<const int64_t>(logits.rows, num_keys.integer),
                          .messages = messages.matrix<const int64_t>(kAnySize, 1 + kAnswerSize),
                          .num_ranks = num_ranks.integer_in({1, 1 << 20}),
                          .out = call.output().matrix<int64_t>()});
}

// One step of fastdeploy.distributed.sample.
const RegisterOp op({.name = "sample_shard",
                     .parameters = sample_parameters({integer("vocab_start"), integer("num_keys"),
                                                      tensor("top_keys").optional(),
                                                      tensor("messages").optional(),
                                                      integer("num_ranks")}),
                     .outputs = {"message"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
