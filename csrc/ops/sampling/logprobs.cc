#include "ops/sampling/logprobs.h"

#include "core/call.h"
#include "ops/sampling/options.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const int64_t rows = args[0].size(0), count = args[2].integer;
  return {{DType::kFloat32, {rows}},
          {DType::kInt64, {rows}},
          {DType::kInt64, {rows, count}},
          {DType::kFloat32, {rows, count}}};
}

void run(Call& call) {
  const auto& [logits, ids, num_logprobs, vocab_size] = call.args.first_of<4>();
  num_logprobs.integer_in({0, kMostRanked});
  call.launch(LogprobsParams{.logits = read_logits(logits, vocab_size),
                             .ids = ids.vector<const int64_t>(logits.size(0)),
                             .logprob = call.output().vector<float>(),
                             .rank = call.output().vector<int64_t>(),
                             .top_ids = call.output().matrix<int64_t>(),
                             .top_logprobs = call.output().matrix<float>()});
}

// The second half of sample_with_logprobs.
const RegisterOp op({.name = "logprobs",
                     .parameters = {tensor("logits"), tensor("ids"), integer("num_logprobs"),
                                    integer("vocab_size").optional()},
                     .outputs = {"logprob", "rank", "top_ids", "top_logprobs"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
