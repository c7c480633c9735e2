#include "ops/layers/add_norm.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const auto& [residual, update, update_bias, weight] = args.first_of<4>();
  return {{weight.dtype, {residual.size(0), residual.size(1)}}};
}

void run(Call& call) {
  const auto& [residual, update, update_bias, weight, bias, eps, subtract_mean] =
      call.args.first_of<7>();
  weight.expect(kFloats);
  const AnyMatrix sum = residual.any_matrix({weight.dtype, DType::kFloat32});
  if (update_bias.given() && !update.given()) update_bias.reject("needs an update");
  if (!(eps.real >= 0)) eps.reject("must be 0 or more, got ", eps.real);
  AddNormParams params{.residual = sum,
                       .update = {update.any_matrix(weight.dtype, sum.rows, sum.cols),
                                  update_bias.any_vector(weight.dtype, sum.cols)},
                       .weight = weight.any_vector(kFloats, sum.cols),
                       .bias = bias.any_vector(weight.dtype, sum.cols),
                       .eps = eps.real,
                       .weight_offset = call.args.or_none("weight_offset").real,
                       .subtracts_mean = subtract_mean.integer != 0};
  params.out = call.output().any_matrix(kFloats);
  if (residual.numel() > 0) call.launch(params);
}

const RegisterOp op(
    {.name = "add_norm",
     .parameters = {tensor("residual").in_place(), tensor("update").optional(),
                    tensor("update_bias").optional(), tensor("weight"), tensor("bias").optional(),
                    real("eps"), flag("subtract_mean"),
                    real("weight_offset").optional().starts_form("add_offset_norm")},
     .outputs = {"out"},
     .infer = infer,
     .run = run});

}  // namespace
}  // namespace fd
