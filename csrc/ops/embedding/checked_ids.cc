#include "ops/embedding/checked_ids.h"

#include "core/call.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) { return {{DType::kInt64, args[0].shape()}}; }

void run(Call& call) {
  const auto& [ids, rows] = call.args.first_of<2>();
  const int64_t count = rows.integer_in(at_least(0));
  CheckedIdsParams params{ids.flat_integers()};
  // Checking is all that this op is for, so it does so on a GPU too, at the cost of a sync.
  const FlatIntegers given = call.on_host(ids).flat_integers();
  for (int64_t i = 0; i < given.size(); ++i) {
    if (within(given[i], count)) continue;
    ids.reject("must be 0 to ", count - 1, ", got ", given[i], " at flat index ", i);
  }
  params.out = {static_cast<int64_t*>(call.output().data), ids.numel()};
  call.launch(Each<CheckedIdsParams>{params});
}

const RegisterOp op({.name = "embedding_checked_ids",
                     .parameters = {tensor("ids"), integer("rows")},
                     .outputs = {"out"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
