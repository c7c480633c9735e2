#include "ops/moe/route.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const Shape shape{args[0].size(0), args[1].integer_in({1, RouteParams::kMostExperts})};
  return {{DType::kInt32, shape}, {DType::kFloat32, shape}};
}

void run(Call& call) {
  const auto& [scores, top_k, bias, sigmoid, renormalize] = call.args.first_of<5>();
  RouteParams params{.scores = scores.any_matrix(kFloats, kAnySize, {1, RouteParams::kMostExperts}),
                     .sigmoid = sigmoid.integer != 0,
                     .renormalize = renormalize.integer != 0};
  top_k.integer_in({1, params.scores.cols});
  params.bias = bias.any_vector(kFloats, params.scores.cols);
  params.experts = call.output().matrix<int32_t>();
  params.weights = call.output().matrix<float>();
  if (params.scores.rows > 0) call.launch(params);
}

const RegisterOp op({.name = "moe_route",
                     .parameters = {tensor("scores"), integer("top_k"), tensor("bias").optional(),
                                    flag("sigmoid"), flag("renormalize")},
                     .outputs = {"experts", "weights"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
