#include "ops/layers/activate.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const auto& [x, activation, gated] = args.first_of<3>();
  const int64_t width = x.size(1);
  return {{x.dtype, {x.size(0), gated.integer && width != kUnknown ? width / 2 : width}}};
}

void run(Call& call) {
  const auto& [x, activation, gated] = call.args.first_of<3>();
  const int64_t kind = activation.integer_in({0, static_cast<int>(Activation::kCount) - 1});
  ActivateParams params{.x = x.any_matrix(kFloats), .activation = static_cast<Activation>(kind)};
  if (gated.integer && params.x.cols % 2 != 0) {
    x.reject("must have an even width when gated, got ", params.x.cols);
  }
  params.out = call.output().any_matrix(kFloats);
  if (x.numel() == 0) return;
  if (gated.integer) {
    params.x.cols /= 2;
    params.linear = params.x;
    params.linear.data += params.x.cols * params.x.col_stride * size_of(x.dtype);
  }
  call.launch(params);
}

const RegisterOp op({.name = "activate",
                     .parameters = {tensor("x"), integer("activation"), flag("gated")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
