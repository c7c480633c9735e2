#include "ops/layers/split_heads.h"

#include "core/call.h"

namespace fd {
namespace {

constexpr Extent kHeadCounts{1, 1 << 20};

OutputSpecs infer(Args args) {
  const auto& [qkv, bias, cos, sin, num_heads, num_kv_heads] = args.first_of<6>();
  const int64_t heads = num_heads.integer_in(kHeadCounts);
  const int64_t kv_heads = num_kv_heads.integer_in(kHeadCounts);
  const int64_t size = qkv.size(1) == kUnknown ? kUnknown : qkv.size(1) / (heads + 2 * kv_heads);
  const OutputSpec keys{qkv.dtype, {qkv.size(0), kv_heads, size}};
  return {{qkv.dtype, {qkv.size(0), heads, size}}, keys, keys};
}

void run(Call& call) {
  const auto& [qkv, bias, cos, sin, num_heads, num_kv_heads] = call.args.first_of<6>();
  const AnyMatrix values = qkv.any_matrix(kFloats);
  const int64_t heads =
      num_heads.integer_in(kHeadCounts) + 2 * num_kv_heads.integer_in(kHeadCounts);
  const int64_t size = values.cols / heads;
  if (values.cols % heads != 0) {
    qkv.reject("must have a width that its ", heads, " heads divide, got ", values.cols);
  }
  if (cos.given() != sin.given()) cos.reject("and sin must be given together");
  SplitHeadsParams params{.qkv = {values, bias.any_vector(qkv.dtype, values.cols)},
                          .cos = cos.any_matrix(DType::kFloat32, values.rows, {0, size / 2}),
                          .pairs_neighbours = call.args.or_none("pairs_neighbours").integer == 1};
  params.sin = sin.any_matrix(DType::kFloat32, values.rows, params.cos.cols);
  for (AnyArray<3>* out : {&params.q, &params.k, &params.v}) {
    *out = call.output().any_array(kFloats, kAnySize, kAnySize, kAnySize);
  }
  if (qkv.numel() > 0) call.launch(params);
}

const RegisterOp op(
    {.name = "split_heads",
     .parameters = {tensor("qkv"), tensor("bias").optional(), tensor("cos").optional(),
                    tensor("sin").optional(), integer("num_heads"), integer("num_kv_heads"),
                    flag("pairs_neighbours").optional().starts_form("split_paired_heads")},
     .outputs = {"q", "k", "v"},
     .infer = infer,
     .run = run});

}  // namespace
}  // namespace fd
