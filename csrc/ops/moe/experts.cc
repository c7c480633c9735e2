#include "ops/moe/experts.h"

#include "core/call.h"

namespace fd {
namespace {

constexpr int64_t kMostExperts = 1 << 16, kMostPairs = 1 << 24;

// A weight is followed by the other fields of a QuantizedWeight, which are None if it is not one.
constexpr int kInFeatures = 4;

bool is_quantized(const Arg& weight) { return (&weight)[kInFeatures].given(); }

ExpertWeights read_weights(Call& call, const Arg& arg, int64_t experts, int64_t outputs,
                           int64_t inputs) {
  if (is_quantized(arg)) {
    const QuantizedWeight weight = read_quantized(&arg, experts);
    if (weight.inputs != inputs || weight.outputs != outputs) {
      arg.reject("must have ", inputs, " inputs and ", outputs, " outputs, got ", weight.inputs,
                 " and ", weight.outputs);
    }
    return {.quantized = weight};
  }
  if (arg.rank != 4) return {.plain = arg.any_array(kFloats, experts, outputs, inputs)};
  const auto panels =
      arg.any_array(kFloats, experts, ceil_div(outputs, kPanelWidth), inputs, kPanelWidth);
  if (!arg.is_contiguous() || !call.on_cpu())
    arg.reject("can be panels only if it is contiguous and on the CPU");
  return {.panels = panels};
}

void check_experts(Call& call, const Arg& arg, int64_t count) {
  const AnyMatrix ids = call.on_host(arg).any_matrix(kIntegers);
  for (int64_t token = 0; token < ids.rows; ++token) {
    for (int64_t i = 0; i < ids.cols; ++i) {
      if (const int64_t id = ids[token].integer(i); id < -1 || id >= count)
        arg.reject("must be from -1 to ", count - 1, ", got ", id, " in row ", token);
    }
  }
}

OutputSpecs infer(Args args) { return {{args[0].dtype, {args[0].size(0), args[0].size(1)}}}; }

void run(Call& call) {
  const auto& [x, experts, weights, activation, addend] = call.args.first_of<5>();
  const Arg &gate_up = call["gate_up"], &down = call["down"];
  if (!is_quantized(down) && down.rank != 4) down.expect(kFloats, {kAnySize, kAnySize, kAnySize});
  if (!is_quantized(gate_up)) gate_up.expect(kFloats);
  const DTypes dtypes = is_quantized(gate_up) ? kFloats : DTypes{DType::kFloat32, gate_up.dtype};
  ExpertsParams params{
      .x = x.any_matrix(dtypes, kAnySize, at_least(1)),
      .num_experts = down.size(0),
      .width = is_quantized(down) ? (&down)[kInFeatures].integer_in({1, INT32_MAX}) : down.size(2)};
  const int64_t tokens = params.x.rows, size = params.x.cols, count = params.num_experts;
  if (count < 1 || count > kMostExperts || params.width < 1)
    down.reject("must have 1 to ", kMostExperts, " experts, with a width of 1 or more");
  params.down = read_weights(call, down, count, size, params.width);
  params.gate_up = read_weights(call, gate_up, count, 2 * params.width, size);
  params.experts =
      experts.any_matrix(kIntegers, tokens, {1, kMostPairs / greater<int64_t>(tokens, 1)});
  params.weights = weights.any_matrix(kFloats, tokens, params.top_k());
  params.addend = addend.any_matrix(x.dtype, tokens, size);
  params.activation =
      static_cast<Activation>(activation.integer_in({0, static_cast<int>(Activation::kCount) - 1}));
  if (call.checks_contents()) check_experts(call, experts, count);
  params.bad_expert = call.alarm(experts);
  params.out = call.output().any_matrix(kFloats);
  if (tokens > 0) call.launch(params);
}

#define FD_WEIGHT(name)                                                              \
  tensor(name), tensor(name "_scales").optional(), tensor(name "_zeros").optional(), \
      tensor(name "_order").optional(), integer(name "_in_features").optional(),     \
      integer(name "_out_features").optional(), integer(name "_group_size").optional()

const RegisterOp op({.name = "moe_experts",
                     .parameters = {tensor("x"), tensor("experts"), tensor("weights"),
                                    integer("activation"), tensor("addend").optional(),
                                    FD_WEIGHT("gate_up"), FD_WEIGHT("down")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
