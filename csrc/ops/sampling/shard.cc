#include "ops/sampling/shard.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const int64_t keys = lesser<int64_t>(args.named("num_keys").integer, kMostRanked);
  return {{DType::kInt64,
           {args[0].size(0), 1 + (args.named("top_keys").given() ? kAnswerSize : keys)}}};
}

void run(Call& call) {
  ShardParams params{.logits = call["logits"].any_matrix(kFloats)};
  const int64_t rows = params.logits.rows;
  params.options = read_options(call, rows, call["vocab_size"].integer_in({1, kMaxVocab}));
  // The last shards of a padded head reach past the vocabulary.
  const int64_t vocab = params.options.vocab_size;
  params.vocab_start = static_cast<int>(lesser(call["vocab_start"].integer_in(at_least(0)), vocab));
  params.logits.cols = lesser(params.logits.cols, vocab - params.vocab_start);
  const int64_t num_keys = call["num_keys"].integer_in({1, kMostRanked});
  params.top_keys = call["top_keys"].matrix<const int64_t>(rows, num_keys);
  params.messages = call["messages"].matrix<const int64_t>(kAnySize, 1 + kAnswerSize);
  params.num_ranks = call["num_ranks"].integer_in({1, 1 << 20});
  params.out = call.output().matrix<int64_t>();
  call.launch(params);
}

// One step of fastdeploy.distributed.sample.
const RegisterOp op({.name = "sample_shard",
                     .parameters = sample_parameters("sample_shard_from_buffer",
                                                     {integer("vocab_start"), integer("num_keys"),
                                                      tensor("top_keys").optional(),
                                                      tensor("messages").optional(),
                                                      integer("num_ranks")}),
                     .outputs = {"message"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
