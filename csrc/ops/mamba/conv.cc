#include "ops/mamba/conv.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) { return {{args[0].dtype, {args[0].size(0), args[0].size(1)}}}; }

void run(Call& call) {
  const auto& [x, weight, bias, state, cu_seqlens, slots, past_lens, silu] =
      call.args.first_of<8>();
  ConvParams params{.x = x.any_matrix(kFloats), .silu = silu.integer != 0};
  const int64_t channels = params.x.cols;
  params.weight = weight.any_matrix(kFloats, channels, {1, ConvParams::kMostTaps});
  params.bias = bias.any_vector(kFloats, channels);
  params.state = state.any_array(x.dtype, kAnySize, channels, params.taps() - 1);
  params.sequences = read_sequences(call, cu_seqlens, slots, past_lens, state);
  params.out = call.output().any_matrix(kFloats);
  if (x.numel() > 0) call.launch(params);
}

const RegisterOp op({.name = "causal_conv1d",
                     .parameters = {tensor("x"), tensor("weight"), tensor("bias").optional(),
                                    tensor("state").in_place(), tensor("cu_seqlens"),
                                    tensor("slots"), tensor("past_lens"), flag("silu")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
