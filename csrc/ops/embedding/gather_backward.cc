#include "ops/embedding/gather_backward.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const auto& [ids, out_grad, rows] = args.first_of<3>();
  return {{out_grad.dtype, {rows.integer, out_grad.size(out_grad.rank - 1)}}};
}

FlatRows read_rows(const Arg& out_grad, const Arg& ids) {
  out_grad.expect(kFloats);
  if (out_grad.rank != ids.rank + 1) {
    out_grad.reject("must have ", ids.rank + 1, " dimensions, one more than ids, got ",
                    out_grad.rank);
  }
  const int64_t width = out_grad.sizes[ids.rank];
  FlatRows rows{.first = {static_cast<char*>(out_grad.data), out_grad.dtype, width,
                          width > 1 ? out_grad.strides[ids.rank] : 1},
                .rank = 1,
                .sizes = {1}};
  for (int dim = 0; dim < ids.rank; ++dim) {
    const int64_t size = out_grad.sizes[dim], stride = out_grad.strides[dim];
    if (size != ids.sizes[dim]) {
      out_grad.reject("must have size ", ids.sizes[dim], " in dimension ", dim, " as ids has, got ",
                      size);
    }
    if (size == 1) continue;
    const int last = rows.rank - 1;
    if (rows.sizes[last] != 1 && rows.strides[last] != size * stride) rows.sizes[rows.rank++] = 1;
    rows.sizes[rows.rank - 1] *= size;
    rows.strides[rows.rank - 1] = stride;
  }
  return rows;
}

void run(Call& call) {
  const auto& [ids, out_grad, rows, vocab_start, padding_idx] = call.args.first_of<5>();
  Lookups lookups = read_lookups(ids, vocab_start, rows.integer_in({0, Lookups::kLimit}));
  if (padding_idx.given()) {
    lookups.skipped_row = padding_idx.integer_in(at_least(0)) - lookups.vocab_start;
  }
  const GatherBackwardParams params{lookups, read_rows(out_grad, ids),
                                    call.output().any_matrix(kFloats)};
  if (params.weight_grad.rows > 0 && params.weight_grad.cols > 0) call.launch(params);
}

// Paddle takes an op with "_grad" in its name for part of another, and crashes on tracing it.
const RegisterOp op({.name = "embedding_gather_backward",
                     .parameters = {tensor("ids"), tensor("out_grad"), integer("rows"),
                                    integer("vocab_start"), integer("padding_idx").optional()},
                     .outputs = {"weight_grad"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
