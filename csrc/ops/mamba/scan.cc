#include "ops/mamba/scan.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const Arg& x = args[0];
  return {{x.dtype, {x.size(0), x.size(1), x.size(2)}}};
}

void run(Call& call) {
  const auto& [x, dt, a, b, c, d, dt_bias, state, cu_seqlens, slots, past_lens, dt_min, dt_max] =
      call.args.first_of<13>();
  ScanParams params{.x = x.any_array(kFloats, kAnySize, kAnySize, kAnySize),
                    .dt_min = dt_min.real,
                    .dt_max = dt_max.real};
  const auto [tokens, heads, head_size] = params.x.sizes;
  params.dt = dt.any_matrix(kFloats, tokens, heads);
  params.a = a.any_vector(kFloats, heads);
  params.b = b.any_array(x.dtype, tokens, at_least(1), Extent(1, ScanParams::kMostStateSize));
  const int64_t groups = b.size(1), state_size = b.size(2);
  if (heads % groups != 0)
    b.reject("has ", groups, " groups, which must divide x's ", heads, " heads");
  params.c = c.any_array(x.dtype, tokens, groups, state_size);
  params.d = d.any_vector(kFloats, heads);
  params.dt_bias = dt_bias.any_vector(kFloats, heads);
  params.state = state.any_array(DType::kFloat32, kAnySize, heads, head_size, state_size);
  if (!(dt_min.real <= dt_max.real)) {
    dt_min.reject("must be at most dt_max, got ", dt_min.real, " and ", dt_max.real);
  }
  const Arg& chunk_size = call.args.or_none("chunk_size");
  params.chunk_size = chunk_size.given() ? chunk_size.integer_in(at_least(1)) : tokens;
  params.sequences = read_sequences(call, cu_seqlens, slots, past_lens, state);
  params.out = call.output().any_array(kFloats, tokens, heads, head_size);
  if (x.numel() > 0) call.launch(params);
}

const RegisterOp op(
    {.name = "selective_scan",
     .parameters = {tensor("x"), tensor("dt"), tensor("A"), tensor("B"), tensor("C"), tensor("D"),
                    tensor("dt_bias"), tensor("state").in_place(), tensor("cu_seqlens"),
                    tensor("slots"), tensor("past_lens"), real("dt_min"), real("dt_max"),
                    integer("chunk_size").starts_form("selective_scan_in_chunks")},
     .outputs = {"out"},
     .infer = infer,
     .run = run});

}  // namespace
}  // namespace fd
