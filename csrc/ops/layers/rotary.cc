#include "ops/layers/rotary.h"

#include "core/call.h"
#include "core/each.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const OutputSpec table{DType::kFloat32, {args[0].size(0), args[1].size(0)}};
  return {table, table};
}

void run(Call& call) {
  RotaryParams params{call["positions"].any_vector(kIntegers),
                      call["frequencies"].vector<const float>()};
  call.expect_values(call["positions"], params.positions.size, {INT32_MIN, INT32_MAX});
  params.cos = call.output().matrix<float>();
  params.sin = call.output().matrix<float>();
  call.launch(Each<RotaryParams>{params});
}

const RegisterOp op({.name = "rotary_angles",
                     .parameters = {tensor("positions"), tensor("frequencies")},
                     .outputs = {"cos", "sin"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
