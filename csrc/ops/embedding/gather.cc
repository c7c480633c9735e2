#include "ops/embedding/gather.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const auto& [ids, weight] = args.first_of<2>();
  Shape shape = ids.shape();
  shape.push_back(weight.size(1));
  return {{weight.dtype, shape}};
}

void run(Call& call) {
  const auto& [ids, weight, vocab_start] = call.args.first_of<3>();
  if (ids.rank >= kMaxRank) ids.reject("must have under ", kMaxRank, " dimensions, got ", ids.rank);
  GatherParams params{.ids = ids.flat_integers(),
                      .weight = weight.any_matrix(kFloats),
                      .vocab_start = vocab_start.integer_in(at_least(0))};
  const int64_t width = params.weight.cols;
  params.out = {static_cast<char*>(call.output().data), weight.dtype, ids.numel(), width, width};
  call.launch(params);
}

const RegisterOp op({.name = "embedding_gather",
                     .parameters = {tensor("ids"), tensor("weight"), integer("vocab_start")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
