#include "ops/mamba/norm.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) { return {{args[0].dtype, {args[0].size(0), args[0].size(1)}}}; }

void run(Call& call) {
  const auto& [x, gate, weight, group_size, eps] = call.args.first_of<5>();
  NormParams params{.x = x.any_matrix(kFloats), .eps = eps.real};
  const int64_t width = params.x.cols;
  params.gate = gate.any_matrix(x.dtype, params.x.rows, width);
  params.weight = weight.any_vector(kFloats, width);
  params.group_size = group_size.given() ? group_size.integer_in(at_least(1)) : width;
  if (width > 0 && width % params.group_size != 0) {
    group_size.reject("must divide x's ", width, " columns, got ", params.group_size);
  }
  if (!(eps.real >= 0)) eps.reject("must be 0 or more, got ", eps.real);
  params.out = call.output().any_matrix(kFloats);
  if (x.numel() > 0) call.launch(params);
}

const RegisterOp op({.name = "gated_rms_norm",
                     .parameters = {tensor("x"), tensor("gate").optional(), tensor("weight"),
                                    integer("group_size").optional(), real("eps")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
