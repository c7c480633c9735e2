#include "ops/quantized/quantize.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const auto& [weight, bits, group_size, is_transposed] = args.first_of<4>();
  if (bits.integer != 4 && bits.integer != 8) bits.reject("must be 4 or 8, got ", bits.integer);
  const auto runs = [&](int dim, int64_t length) {
    return weight.size(dim) == kUnknown ? kUnknown : ceil_div(weight.size(dim), length);
  };
  const int inputs = is_transposed.integer;
  const int64_t panels = runs(!inputs, kPanelWidth);
  const int64_t groups = runs(inputs, read_group_size(group_size) * kBlock);
  return {{DType::kInt32, {panels, runs(inputs, kBlock), bits.integer, kPanelWidth}},
          {DType::kBFloat16, {panels, groups, kPanelWidth}}};
}

// A group's scale tells of a weight that is not finite. On a GPU this waits for the kernel.
void refuse_spoiled(Call& call, const Arg& scales, const QuantizedWeight& out) {
  const auto* values = static_cast<const BFloat16*>(call.on_host(scales).data);
  for (int64_t i = 0; i < out.scales.size; ++i) {
    if (to_float(values[i]) == to_float(values[i])) continue;
    const int64_t output = i / kPanelWidth / out.groups() * kPanelWidth + i % kPanelWidth;
    call["weight"].reject("has a NaN or an infinity among the weights of output ", output);
  }
}

void run(Call& call) {
  const auto& [weight, bits, group_size, is_transposed] = call.args.first_of<4>();
  const AnyMatrix given = weight.any_matrix(kFloats, {1, INT32_MAX}, {1, INT32_MAX});
  const AnyMatrix by_output = is_transposed.integer ? given : transposed(given);
  const Arg words = call.output(), scales = call.output();
  const QuantizedWeight out{
      .words = static_cast<uint32_t*>(words.data),
      .scales = {static_cast<char*>(scales.data), scales.dtype, scales.numel()},
      .bits = static_cast<int>(bits.integer),
      .inputs = by_output.cols,
      .outputs = by_output.rows,
      .blocks = words.size(1),
      .group_blocks = read_group_size(group_size)};
  call.launch(QuantizeParams{by_output, out});
  refuse_spoiled(call, scales, out);
}

const RegisterOp op({.name = "quantize_weight",
                     .parameters = {tensor("weight"), integer("bits"), integer("group_size"),
                                    flag("transposed")},
                     .outputs = {"words", "scales"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
