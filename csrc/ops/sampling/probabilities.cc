#include "ops/sampling/probabilities.h"

#include "core/call.h"

namespace fd {
namespace {

AnyMatrix read_probs(const Arg& probs) {
  return probs.any_matrix(DType::kFloat32, kAnySize, {1, kMaxVocab});
}

OutputSpecs one_id_a_row(Args args) { return {{DType::kInt64, {args[0].size(0), 1}}}; }

OutputSpecs like_probs(Args args) {
  return {{DType::kFloat32, {args[0].size(0), args[0].size(1)}}};
}

void run_rejection(Call& call) {
  const auto& [probs, top_p, top_k, seed] = call.args.first_of<4>();
  RejectionParams params{.probs = read_probs(probs),
                         .top_p = top_p.per_row_real(at_least(probs.size(0))),
                         .top_k = top_k.per_row_integer(at_least(probs.size(0))),
                         .seed = {.scalar = seed.integer}};
  if (seed.is_tensor) {
    seed.expect(kIntegers, {});
    params.seed.scalar = call.on_host(seed).per_row_integer(1)[0];
  }
  if (params.seed.scalar == -1) params.seed = call.random_seed();
  params.ids = call.output().vector<int64_t>();
  call.launch(params);
}

void run_top_k(Call& call) {
  const auto& [probs, top_k] = call.args.first_of<2>();
  call.launch(FilterParams{.probs = read_probs(probs),
                           .top_k = top_k.per_row_integer(at_least(probs.size(0))),
                           .out = call.output().matrix<float>()});
}

void run_min_p(Call& call) {
  const auto& [probs, min_p] = call.args.first_of<2>();
  call.launch(FilterParams{.probs = read_probs(probs),
                           .min_p = min_p.per_row_real(at_least(probs.size(0))),
                           .out = call.output().matrix<float>()});
}

const RegisterOp rejection({.name = "rejection_top_p_sampling",
                            .parameters = {tensor("probs"), tensor("top_p"),
                                           tensor("top_k").optional(),
                                           per_row(integer("seed")).or_on_cpu()},
                            .outputs = {"ids"},
                            .infer = one_id_a_row,
                            .run = run_rejection});

const RegisterOp top_k({.name = "top_k_renorm_probs",
                        .parameters = {tensor("probs"), tensor("top_k")},
                        .outputs = {"out"},
                        .infer = like_probs,
                        .run = run_top_k});

const RegisterOp min_p({.name = "min_p_sampling",
                        .parameters = {tensor("probs"), tensor("min_p")},
                        .outputs = {"out"},
                        .infer = like_probs,
                        .run = run_min_p});

}  // namespace
}  // namespace fd
