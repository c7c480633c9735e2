#include "ops/embedding/renorm.h"

#include "core/call.h"

namespace fd {
namespace {

AnyMatrix read_weight(const Arg& weight) {
  const AnyMatrix matrix = weight.any_matrix(kFloats);
  if (matrix.rows > Lookups::kLimit) {
    weight.reject("must have at most ", Lookups::kLimit, " rows, got ", matrix.rows);
  }
  return matrix;
}

float read_norm_type(const Arg& norm_type) {
  if (std::isnan(norm_type.real)) norm_type.reject("must be a number, got nan");
  return norm_type.real;
}

OutputSpecs infer_norms(Args args) { return {{DType::kFloat32, args[0].shape()}}; }

void run_norms(Call& call) {
  const auto& [ids, weight, norm_type, vocab_start] = call.args.first_of<4>();
  const AnyMatrix matrix = read_weight(weight);
  NormsParams params{read_lookups(ids, vocab_start, matrix.rows), matrix,
                     read_norm_type(norm_type)};
  params.norms = {static_cast<float*>(call.output().data), ids.numel()};
  call.launch(params);
}

void run_renorm(Call& call) {
  const auto& [ids, weight, max_norm, norm_type, vocab_start, norms] = call.args.first_of<6>();
  if (!(max_norm.real >= 0)) max_norm.reject("must be 0 or more, got ", max_norm.real);
  const AnyMatrix matrix = read_weight(weight);
  const RenormParams params{read_lookups(ids, vocab_start, matrix.rows), matrix,
                            read_norm_type(norm_type), max_norm.real,
                            norms.vector<const float>(ids.numel())};
  if (ids.numel() > 0 && weight.numel() > 0) call.launch(params);
}

const RegisterOp norms_op({.name = "embedding_norms",
                           .parameters = {tensor("ids"), tensor("weight"), real("norm_type"),
                                          integer("vocab_start")},
                           .outputs = {"norms"},
                           .infer = infer_norms,
                           .run = run_norms});

const RegisterOp renorm_op({.name = "embedding_renorm",
                            .parameters = {tensor("ids"), tensor("weight").in_place(),
                                           real("max_norm"), real("norm_type"),
                                           integer("vocab_start"), tensor("norms").optional()},
                            .run = run_renorm});

}  // namespace
}  // namespace fd
