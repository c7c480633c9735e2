// The CPU kernels of every sampler. They share one file so that they share one copy of the phases.
#include <vector>

#include "ops/sampling/cpu_row.h"
#include "ops/sampling/logprobs.h"
#include "ops/sampling/nucleus.h"
#include "ops/sampling/probabilities.h"
#include "ops/sampling/sample.h"
#include "ops/sampling/shard.h"

namespace fd {

template <>
void run_simd<kIsa>(const SampleParams& params) {
  process_rows(params);
}

template <>
void run_simd<kIsa>(const LogprobsParams& params) {
  process_rows(params);
}

template <>
void run_simd<kIsa>(const RejectionParams& params) {
  process_rows(params);
}

template <>
void run_simd<kIsa>(const FilterParams& params) {
  process_rows(params);
}

template <>
void run_simd<kIsa>(const TruncatedParams& params) {
  process_rows(params);
}

template <>
void run_simd<kIsa>(const CandidatesParams& params) {
  process_rows(params);
}

template <>
void run_simd<kIsa>(const ShardParams& params) {
  process_rows(params);
}

// A sequence's positions go in turn, so that none is drawn after a rejected draft.
template <>
void run_simd<kIsa>(const VerifyParams& given) {
  VerifyParams params = given;
  const int64_t batch = params.ids.rows, steps = params.ids.cols;
  std::vector<int64_t> starts(batch);
  for (int64_t i = 1; i < batch; ++i) starts[i] = starts[i - 1] + params.length(i - 1);
  params.starts = {starts.data(), batch};

  parallel_for(batch, 4 * params.logits.cols, [&](int64_t begin, int64_t end) {
    CpuRow row(params.shape());
    for (int64_t sequence = begin; sequence < end; ++sequence) {
      int64_t step = -1;
      do {
        params.process(sequence * steps + ++step, row);
      } while (params.accepts(sequence, step));
      params.finish(sequence, step);
    }
  });
}

}  // namespace fd
