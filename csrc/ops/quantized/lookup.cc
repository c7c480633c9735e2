#include "ops/quantized/lookup.h"

#include "core/call.h"
#include "core/each.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  return {{args.named("like").dtype, {args[0].size(0), args.named("in_features").integer}}};
}

void run(Call& call) {
  QuantizedRowsParams params{.ids = call["ids"].any_vector(kIntegers),
                             .table = read_quantized(&call["words"]),
                             .vocab_start = call["vocab_start"].integer_in(at_least(0))};
  if (params.table.order.data) call["order"].reject("must be None for a table");
  call["like"].expect(kFloats);
  params.out = call.output().any_matrix(kFloats);
  if (params.ids.size > 0) call.launch(Each{params});
}

const RegisterOp op({.name = "quantized_rows",
                     .parameters = {tensor("ids"), tensor("words"), tensor("scales").optional(),
                                    tensor("zeros").optional(), tensor("order").optional(),
                                    integer("in_features"), integer("out_features"),
                                    integer("group_size"), integer("vocab_start"), tensor("like")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
