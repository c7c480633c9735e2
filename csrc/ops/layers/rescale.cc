#include "ops/layers/rescale.h"

#include <cmath>

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const Arg& x = args[0];
  return {{args.named("widen").integer ? DType::kFloat32 : x.dtype, {x.size(0), x.size(1)}}};
}

void run(Call& call) {
  const auto& [x, bias, scale, softcap] = call.args.first_of<4>();
  const AnyMatrix values = x.any_matrix(kFloats);
  RescaleParams params{{values, bias.any_vector(x.dtype, values.cols)}, scale.real, softcap.real};
  if (!std::isfinite(softcap.real) || softcap.real < 0)
    softcap.reject("must be finite and 0 or more, got ", softcap.real);
  params.addend = call["addend"].any_matrix(x.dtype, values.rows, values.cols);
  params.out = call.output().any_matrix(kFloats);
  if (x.numel() > 0) call.launch(params);
}

const RegisterOp op({.name = "rescale",
                     .parameters = {tensor("x"), tensor("bias").optional(), real("scale"),
                                    real("softcap"), flag("widen"), tensor("addend").optional()},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
