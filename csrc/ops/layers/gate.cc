#include "ops/layers/gate.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) { return {{args[0].dtype, {args[0].size(0), args[0].size(1)}}}; }

void run(Call& call) {
  const auto& [x, by, function] = call.args.first_of<3>();
  GateParams params{.x = x.any_matrix(kFloats), .by = by.any_matrix(kFloats)};
  AnyMatrix& gates = params.by;
  if (gates.rows == 1) gates.rows = params.x.rows, gates.row_stride = 0;
  if (gates.cols == 1) gates.cols = params.x.cols, gates.col_stride = 0;
  if (gates.rows != params.x.rows || gates.cols != params.x.cols)
    by.reject("must broadcast to [", params.x.rows, ", ", params.x.cols, "]");
  params.function = static_cast<Gate>(function.integer_in({0, static_cast<int>(Gate::kCount) - 1}));
  params.out = call.output().any_matrix(kFloats);
  if (x.numel() > 0) call.launch(params);
}

const RegisterOp op({.name = "gate",
                     .parameters = {tensor("x"), tensor("by"), integer("function")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
