#include "ops/layers/decay_rates.h"

#include "core/call.h"
#include "core/each.h"

namespace fd {
namespace {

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
