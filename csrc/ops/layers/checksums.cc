#include "ops/layers/checksums.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) { return {{DType::kInt64, {args[0].size(0)}}}; }

void run(Call& call) {
  const AnyMatrix x = call["x"].any_matrix(kFloats);
  call.launch(ChecksumParams{x, call.output().vector<int64_t>()});
}

const RegisterOp op({.name = "row_checksums",
                     .parameters = {tensor("x")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
