#include "ops/sampling/nucleus.h"

#include "core/call.h"
#include "core/each.h"

namespace fd {
namespace {

AnyMatrix read_probs(const Arg& probs) {
  return probs.any_matrix(kFloats, kAnySize, {1, kMaxVocab});
}

OutputSpecs infer_draw(Args args) {
  const Shape shape = {args[0].size(0), 1};
  return {{args[0].dtype, shape}, {DType::kInt64, shape}};
}

void run_draw(Call& call) {
  TruncatedParams params{.probs = read_probs(call["x"])};
  const Extent rows = at_least(params.probs.rows);
  params.top_p = call["ps"].per_row_real(rows);
  params.seed = {call["topp_seed"].any_vector(kIntegers, rows), call["seed"].integer};
  params.rows_share_seed = !call["topp_seed"].given();
  if (params.rows_share_seed && params.seed.scalar == -1) params.seed = call.random_seed();
  params.scores = call.output().any_vector(kFloats);
  params.ids = call.output().vector<int64_t>();
  call.launch(params);
}

const RegisterOp draw_op({.name = "top_p_sampling",
                          .parameters = {tensor("x"), tensor("ps"), tensor("topp_seed").optional(),
                                         integer("seed")},
                          .outputs = {"scores", "ids"},
                          .infer = infer_draw,
                          .run = run_draw});

OutputSpecs infer_candidates(Args args) {
  const Shape shape = {args[0].size(0), args.named("candidates_len").integer};
  return {{args[0].dtype, shape}, {DType::kInt64, shape}, {DType::kInt32, {shape[0]}}};
}

void run_candidates(Call& call) {
  const AnyMatrix probs = read_probs(call["probs"]);
  call["candidates_len"].integer_in({1, kMostRanked});
  const AnyVector top_p = call["top_p"].any_vector(kFloats);
  const Arg& owners = call["batch_id_per_token_output"];
  const auto sequences = owners.vector<const int32_t>(at_least(probs.rows));
  // An earlier FastDeploy passed each row's padding here, which is far more than any sequence.
  const Bounds bounds = call.expect_values(owners, probs.rows, {-1, top_p.size - 1});
  const CandidatesParams params{probs, call.output().any_matrix(kFloats),
                                call.output().matrix<int64_t>()};
  const CutCandidates cut{params, top_p, sequences, bounds, call.output().vector<int32_t>()};
  call.launch(params);
  call.launch(Each<CutCandidates>{cut});
}

const RegisterOp candidates_op({.name = "top_p_candidates",
                                .parameters = {tensor("probs"), tensor("top_p"),
                                               tensor("batch_id_per_token_output"),
                                               integer("candidates_len")},
                                .outputs = {"scores", "ids", "lengths"},
                                .infer = infer_candidates,
                                .run = run_candidates});

}  // namespace
}  // namespace fd
