#include "ops/quantized/product.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  return {{args[0].dtype, {args[0].size(0), args.named("out_features").integer}}};
}

void run(Call& call) {
  QuantizedLinearParams params{.weight = read_quantized(&call["words"])};
  params.x = call["x"].any_matrix(kFloats, kAnySize, params.weight.inputs);
  params.out = call.output().any_matrix(kFloats);
  if (params.x.rows > 0) call.launch(params);
}

const RegisterOp op({.name = "quantized_linear",
                     .parameters = {tensor("x"), tensor("words"), tensor("scales").optional(),
                                    tensor("zeros").optional(), tensor("order").optional(),
                                    integer("in_features"), integer("out_features"),
                                    integer("group_size")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
