#include "ops/attention/attention.h"

#include <algorithm>
#include <cmath>

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const Arg& q = args[0];
  return {{q.dtype, {q.size(0), q.size(1), q.size(2)}}};
}

// Sequences may share blocks that they only read, but a block that one writes must be its own.
void check_blocks(const Arg& tables, const Sequences& sequences, const Arg& cache) {
  const auto blocks = tables.matrix<const int32_t>();
  const int64_t block_size = cache.size(2);
  std::vector<int32_t> written;
  const auto for_each_block = [&](auto body) {
    for (int64_t row = 0; row < sequences.slots.size; ++row) {
      const Span span = sequences.span(row + 1);
      for (int64_t i = 0; span.is_live() && i * block_size < span.position_of(span.end); ++i) {
        body(blocks[span.slot][i], span.slot, (i + 1) * block_size > span.past);
      }
    }
  };
  for_each_block([&](int32_t block, int64_t slot, bool is_written) {
    if (!within(block, cache.size(0))) {
      tables.reject("is ", block, " in row ", slot, ", but ", cache.name(), " has ", cache.size(0),
                    " blocks");
    }
    if (is_written) written.push_back(block);
  });
  std::ranges::sort(written);
  for_each_block([&](int32_t block, int64_t slot, bool is_written) {
    if (std::ssize(std::ranges::equal_range(written, block)) > is_written) {
      tables.reject("gives block ", block, " to row ", slot,
                    ", but this call writes it for another place");
    }
  });
}

void read_paging(Call& call, AttentionParams& params) {
  const Arg &tables = call["block_tables"], &cache = call["key_cache"];
  const int64_t block_size = cache.size(2);
  if (cache.size(0) == 0 || count_bits(static_cast<uint64_t>(block_size)) != 1) {
    cache.reject("must have blocks whose size is a power of two, got ", cache.size(0), " of ",
                 block_size);
  }
  params.block_shift = lowest_bit(static_cast<uint64_t>(block_size));
  params.block_tables = tables.matrix<const int32_t>(kAnySize, at_least(1));
  params.bad_block = call.alarm(tables);
  Sequences& sequences = params.sequences;
  sequences = read_sequences(call, call["cu_seqlens"], call["slots"], call["past_lens"], tables,
                             tables.size(1) * block_size);
  if (!call.checks_contents()) return;
  Sequences on_host = sequences;
  on_host.cu_seqlens = call.on_host(call["cu_seqlens"]).any_vector(kIntegers);
  on_host.slots = call.on_host(call["slots"]).any_vector(kIntegers);
  on_host.past_lens = call.on_host(call["past_lens"]).any_vector(kIntegers);
  check_blocks(call.on_host(tables), on_host, cache);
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
  const Arg &window = call.args.or_none("window"), &softcap = call.args.or_none("softcap");
  params.window = window.given() ? window.integer_in(at_least(1)) : INT64_MAX;
  params.softcap = softcap.real;
  if (!std::isfinite(softcap.real) || softcap.real < 0)
    softcap.reject("must be finite and 0 or more, got ", softcap.real);
  if (call.args.or_none("block_tables").given()) {
    read_paging(call, params);
  } else {
    params.sequences = read_sequences(call, cu_seqlens, slots, past_lens, key_cache, capacity);
  }
  params.out = call.output().any_array(kFloats, tokens, heads, head_size);
  if (q.numel() > 0) call.launch(params);
}

const RegisterOp op(
    {.name = "cached_attention",
     .parameters = {tensor("q"), tensor("k"), tensor("v"), tensor("key_cache").in_place(),
                    tensor("value_cache").in_place(), tensor("cu_seqlens"), tensor("slots"),
                    tensor("past_lens"), real("scale"), flag("default_scale"),
                    tensor("block_tables").starts_form("paged_attention"),
                    integer("window").optional().starts_form("windowed_attention"),
                    real("softcap").optional()},
     .outputs = {"out"},
     .infer = infer,
     .run = run});

}  // namespace
}  // namespace fd
