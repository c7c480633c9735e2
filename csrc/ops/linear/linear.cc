#include "ops/linear/linear.h"

#include "core/call.h"

namespace fd {
namespace {

AnyArray<3> read_panels(const Arg& arg, Extent depth, int64_t outputs) {
  const auto panels = arg.any_array(kFloats, ceil_div(outputs, kPanelWidth), depth, kPanelWidth);
  if (!arg.is_contiguous()) arg.reject("must be contiguous, as panels");
  return panels;
}

// As `out_features`, this stands for as many as a plain weight has.
constexpr int64_t kOfWeight = -1;

int64_t width_of(Args args) {
  const auto& [x, weight, out_features, transposed] = args.first_of<4>();
  return out_features.integer == kOfWeight ? weight.size(!transposed.integer)
                                           : out_features.integer;
}

OutputSpecs infer(Args args) { return {{args[0].dtype, {args[0].size(0), width_of(args)}}}; }

void run(Call& call) {
  const auto& [x, weight, out_features, is_transposed] = call.args.first_of<4>();
  weight.expect(kFloats);
  LinearParams params{.x = x.any_matrix({DType::kFloat32, weight.dtype})};
  const bool is_plain = out_features.integer == kOfWeight;
  if (is_plain) weight.any_matrix(kFloats);
  const int64_t depth = params.x.cols;
  const int64_t width = is_plain ? width_of(call.args) : out_features.integer_in({0, INT32_MAX});
  if (weight.rank == 3) {
    params.panels = read_panels(weight, depth, width);
    if (!call.on_cpu()) weight.reject("can be panels only on the CPU");
  } else if (is_transposed.integer) {
    params.matrix = transposed(weight.any_matrix(kFloats, width, depth));
  } else {
    params.matrix = weight.any_matrix(kFloats, depth, width);
  }
  params.out = call.output().any_matrix(kFloats);
  if (params.x.rows > 0) call.launch(params);
}

const RegisterOp op({.name = "linear",
                     .parameters = {tensor("x"), tensor("weight"), integer("out_features"),
                                    flag("transposed")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

OutputSpecs infer_rows(Args args) {
  return {{DType::kFloat32, {args[0].size(0), args[1].size(1)}}};
}

void run_rows(Call& call) {
  const auto& [ids, panels, rows, vocab_start] = call.args.first_of<4>();
  PanelRowsParams params{.ids = ids.any_vector(kIntegers),
                         .vocab_start = vocab_start.integer_in(at_least(0)),
                         .rows = rows.integer_in({0, INT32_MAX})};
  params.panels = read_panels(panels, kAnySize, params.rows);
  call.expect_cpu();
  params.out = call.output().matrix<float>();
  call.launch_on_cpu(params);
}

const RegisterOp rows_op({.name = "panel_rows",
                          .parameters = {tensor("ids"), tensor("panels"), integer("rows"),
                                         integer("vocab_start")},
                          .outputs = {"out"},
                          .infer = infer_rows,
                          .run = run_rows});

}  // namespace
}  // namespace fd
