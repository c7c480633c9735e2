#include "ops/layers/norm_heads.h"

#include "core/call.h"

namespace fd {
namespace {

void run(Call& call) {
  const auto& [x, weight, first_head, num_heads, eps, weight_offset] = call.args.first_of<6>();
  NormHeadsParams params{.x = x.any_matrix(kFloats),
                         .weight = weight.any_vector(kFloats, at_least(1)),
                         .eps = eps.real,
                         .weight_offset = weight_offset.real};
  const int64_t room = params.x.cols / params.weight.size;
  params.first_head = first_head.integer_in({0, room});
  params.heads_per_token = num_heads.integer_in({0, room - params.first_head});
  if (!(eps.real >= 0)) eps.reject("must be 0 or more, got ", eps.real);
  call.launch(params);
}

const RegisterOp op({.name = "norm_heads",
                     .parameters = {tensor("x").in_place(), tensor("weight"), integer("first_head"),
                                    integer("num_heads"), real("eps"), real("weight_offset")},
                     .run = run});

}  // namespace
}  // namespace fd
