#include "ops/layers/elementwise.h"

#include "core/call.h"
#include "core/each.h"

namespace fd {
namespace {

OutputSpecs infer_add_bias(Args args) {
  const auto& [x, bias, widen] = args.first_of<3>();
  return {{widen.integer ? DType::kFloat32 : x.dtype, {x.size(0), x.size(1)}}};
}

void run_add_bias(Call& call) {
  const auto& [x, bias] = call.args.first_of<2>();
  AddBiasParams params{.x = x.any_matrix(kFloats)};
  params.bias = bias.any_vector(x.dtype, params.x.cols);
  params.out = call.output().any_matrix(kFloats);
  call.launch(Each<AddBiasParams>{params});
}

const RegisterOp add_bias({.name = "add_bias",
                           .parameters = {tensor("x"), tensor("bias").optional(), flag("widen")},
                           .outputs = {"out"},
                           .infer = infer_add_bias,
                           .run = run_add_bias});

OutputSpecs infer_decay_rates(Args args) { return {{DType::kFloat32, {args[0].size(0)}}}; }

void run_decay_rates(Call& call) {
  const AnyVector logs = call["logs"].any_vector(kFloats);
  call.launch(Each<DecayRatesParams>{{logs, call.output().vector<float>()}});
}

const RegisterOp decay_rates({.name = "decay_rates",
                              .parameters = {tensor("logs")},
                              .outputs = {"out"},
                              .infer = infer_decay_rates,
                              .run = run_decay_rates});

}  // namespace
}  // namespace fd
