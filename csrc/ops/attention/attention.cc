#include "ops/attention/attention.h"

#include <cmath>

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const Arg& q = args[0];
  return {{q.dtype, {q.size(0), q.size(1), q.size(2)}}};
}

void run(Call& call) {
  const auto& [q, k, v, key_cache, value_cache, cu_seqlens, slots, past_lens, scale,
               default_scale] = call.args.first_of<10>();
  AttentionParams params{
      .q = q.any_array(kFloats, kAnySize, at_least(1), Extent(1, AttentionParams::kMostHeadSize))};
  const auto [tokens, heads, head_size] = params.q.sizes;
  params.k = k.any_array(q.dtype, tokens, at_least(1), head_size);
  const int64_t kv_heads = params.kv_heads();
  if (heads % kv_heads != 0) k.reject("has ", kv_heads, " heads, which must divide q's ", heads);
  params.v = v.any_array(q.dtype, tokens, kv_heads, head_size);
  params.key_cache = key_cache.any_array(q.dtype, kAnySize, kv_heads, kAnySize, head_size);
  const int64_t capacity = key_cache.size(2);
  params.value_cache =
      value_cache.any_array(q.dtype, key_cache.size(0), kv_heads, capacity, head_size);
  params.scale = default_scale.integer ? 1 / std::sqrt(head_size) : scale.real;
  if (!std::isfinite(params.scale)) scale.reject("must be finite, got ", scale.real);
  params.sequences = read_sequences(call, cu_seqlens, slots, past_lens, key_cache, capacity);
  params.out = call.output().any_array(kFloats, tokens, heads, head_size);
  if (q.numel() > 0) call.launch(params);
}

const RegisterOp op(
    {.name = "cached_attention",
     .parameters = {tensor("q"), tensor("k"), tensor("v"), tensor("key_cache").in_place(),
                    tensor("value_cache").in_place(), tensor("cu_seqlens"), tensor("slots"),
                    tensor("past_lens"), real("scale"), flag("default_scale")},
     .outputs = {"out"},
     .infer = infer,
     .run = run});

}  // namespace
}  // namespace fd
