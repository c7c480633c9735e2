#include "ops/speculation/spread.h"

#include "core/call.h"
#include "core/each.h"

namespace fd {
namespace {

OutputSpecs infer(Args args) {
  const Shape shape = {args.named("token_num_output").integer, 1};
  return {{DType::kFloat32, shape}, {DType::kInt64, shape}, {DType::kInt64, shape}};
}

void run(Call& call) {
  const int64_t batch = call["seq_lens_this_time"].vector<const int32_t>().size;
  const Extent rows = at_least(batch);
  const Arg& starts = call["cu_seqlens_q_output"];
  SpreadParams params{
      Boundaries::from_starts(starts.vector<const int32_t>(at_least(batch + 1)), batch),
      call["top_p"].vector<const float>(rows), call["top_k"].vector<const int64_t>(rows),
      call["infer_seed"].vector<const int64_t>(rows)};
  call["token_num_output"].integer_in({0, INT32_MAX});
  const Alarm bad_start = call.alarm(starts);
  if (call.checks_contents()) {
    const auto host = call.on_host(starts).vector<const int32_t>();
    for (int64_t i = 0; i <= batch; ++i) {
      if (i == 0 ? host[0] != 0 : host[i] < host[i - 1]) {
        starts.reject("must rise from 0, but entry ", i, " is ", host[i]);
      }
    }
  }
  params.own_top_p = call.output().vector<float>();
  params.own_top_k = call.output().vector<int64_t>();
  params.own_seeds = call.output().vector<int64_t>();
  call.launch(Each<SpreadParams>{params});
  Vector<int64_t> seeds = call["infer_seed"].vector<int64_t>();
  seeds.size = batch;
  call.launch(Each<AdvanceSeedsParams>{
      {seeds, call["increment"].integer, starts.vector<const int32_t>(), bad_start}});
}

const RegisterOp op({.name = "build_sampling_params",
                     .parameters = {tensor("top_p"), tensor("top_k"),
                                    tensor("infer_seed").in_place(), tensor("seq_lens_this_time"),
                                    tensor("cu_seqlens_q_output"), integer("token_num_output"),
                                    integer("increment")},
                     .outputs = {"top_p_out", "top_k_out", "seeds"},
                     .infer = infer,
                     .run = run});

}  // namespace
}  // namespace fd
