#include "ops/layers/activate.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const auto& [x, bias, activation, gated] = args.first_of<4>();
  const int64_t width = x.size(1);
  return {{x.dtype, {x.size(0), gated.integer && width != kUnknown ? width / 2 : width}}};
}

void run(Call& call) {
  const auto& [x, bias, activation, gated] = call.args.first_of<4>();
  const AnyMatrix values = x.any_matrix(kFloats);
  const int64_t kind = activation.integer_in({0, static_cast<int>(Activation::kCount) - 1});
  ActivateParams params{.x = {values, bias.any_vector(x.dtype, values.cols)},
                        .activation = static_cast<Activation>(kind),
                        .gated = gated.integer != 0};
  if (params.gated && values.cols % 2 != 0) {
    x.reject("must have an even width when gated, got ", values.cols);
  }
  params.out = call.output().any_matrix(kFloats);
  if (x.numel() > 0) call.launch(params);
}

const RegisterOp op({.name = "activate",
                     .parameters = {tensor("x"), tensor("bias").optional(), integer("activation"),
                                    flag("gated")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
