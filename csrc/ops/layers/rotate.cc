#include "ops/layers/rotate.h"

#include "core/call.h"

namespace fd {
namespace {

void run(Call& call) {
  const auto& [x, cos, sin, num_heads] = call.args.first_of<4>();
  RotateParams params{.x = x.any_array(kFloats, kAnySize, kAnySize, kAnySize)};
  auto& [tokens, heads, head_size] = params.x.sizes;
  if (head_size % 2 != 0) x.reject("must have an even head size, got ", head_size);
  params.cos = cos.any_matrix(DType::kFloat32, tokens, head_size / 2);
  params.sin = sin.any_matrix(DType::kFloat32, tokens, head_size / 2);
  heads = num_heads.integer_in({0, heads});
  if (x.numel() > 0) call.launch(params);
}

const RegisterOp op({.name = "rotate",
                     .parameters = {tensor("x").in_place(), tensor("cos"), tensor("sin"),
                                    integer("num_heads")},
                     .run = run});

}  // namespace
}  // namespace fd
