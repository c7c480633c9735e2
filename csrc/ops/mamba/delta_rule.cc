#include "ops/mamba/delta_rule.h"

#include <cmath>

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const Arg& v = args.named("v");
  return {{v.dtype, {v.size(0), v.size(1), v.size(2)}}};
}

void run(Call& call) {
  const auto& [q, k, v, dt, beta, a, dt_bias, state, cu_seqlens, slots, past_lens] =
      call.args.first_of<11>();
  const Extent key_sizes(1, DeltaRuleParams::kMostKeySize);
  DeltaRuleParams params{.q = q.any_array(kFloats, kAnySize, at_least(1), key_sizes)};
  const auto [tokens, key_heads, key_size] = params.q.sizes;
  params.k = k.any_array(q.dtype, tokens, key_heads, key_size);
  params.v = v.any_array(q.dtype, tokens, kAnySize, kAnySize);
  const int64_t heads = params.heads(), value_size = params.value_size();
  if (heads % key_heads != 0)
    q.reject("has ", key_heads, " heads, which must divide v's ", heads, " heads");
  params.dt = dt.any_matrix(kFloats, tokens, heads);
  params.beta = beta.any_matrix(kFloats, tokens, heads);
  params.a = a.any_vector(kFloats, heads);
  params.dt_bias = dt_bias.any_vector(kFloats, heads);
  params.state = state.any_array(DType::kFloat32, kAnySize, heads, key_size, value_size);
  params.scale = 1 / std::sqrt(static_cast<float>(key_size));
  params.sequences = read_sequences(call, cu_seqlens, slots, past_lens, state);
  params.out = call.output().any_array(kFloats, tokens, heads, value_size);
  if (v.numel() > 0) call.launch(params);
}

const RegisterOp op({.name = "gated_delta_rule",
                     .parameters = {tensor("q"), tensor("k"), tensor("v"), tensor("dt"),
                                    tensor("beta"), tensor("A"), tensor("dt_bias"),
                                    tensor("state").in_place(), tensor("cu_seqlens"),
                                    tensor("slots"), tensor("past_lens")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
