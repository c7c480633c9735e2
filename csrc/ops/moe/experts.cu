// The pairs are sorted by expert on the device, so every grid's size is known without a sync. They
// are then the members of two routed products: see ops/linear/row_tile.cuh.
#include "cuda/for_each.cuh"
#include "ops/linear/linear.cuh"
#include "ops/moe/experts.h"
#include "ops/quantized/product.cuh"

namespace fd {
namespace {

struct Sorting : ExpertsParams {
  Member* members;
  Span* spans;
  int longest_span;

  // Where an expert's spans start, if so many pairs come before its own. Either rule leaves room
  // for them, and the one that makes the list shorter holds.
  FD_SHARED int first_span(int expert, int before) const {
    const bool is_sparse = num_pairs() <= num_pairs() / longest_span + num_experts + 1;
    return is_sparse ? before : before / longest_span + expert + 1;
  }
};

// A block of one warp takes an expert, from -1 on.
__global__ void __launch_bounds__(kWarpSize) moe_sort_kernel(FD_PARAMS Sorting params) {
  const int expert = static_cast<int>(blockIdx.x) - 1;
  const int pairs = params.num_pairs(), top_k = params.top_k();
  int before = 0, count = 0;
  for (int pair = lane_idx(); pair < pairs; pair += kWarpSize) {
    const int other = params.expert_of(pair / top_k, pair % top_k);
    before += other < expert, count += other == expert;
  }
  before = warp_reduce(before, Sum{});
  // A lane's pairs come after those of the lanes before it.
  int place = warp_running_sum(count) - count;
  count = warp_reduce(count, Sum{});
  for (int pair = lane_idx(); count > 0 && pair < pairs; pair += kWarpSize) {
    if (params.expert_of(pair / top_k, pair % top_k) == expert)
      store(params.members + before + place++, Member{pair, expert});
  }
  const int first = params.first_span(expert, before);
  const int end = params.first_span(expert + 1, before + count);
  for (int span = first + lane_idx(); span < end; span += kWarpSize) {
    const int taken = lesser((span - first) * params.longest_span, count);
    const int members = expert < 0 ? 0 : lesser(count - taken, params.longest_span);
    store(params.spans + span, Span{before + taken, members, expert});
  }
}

// Long spans read the weights less often, and short ones waste less on rows that are not there.
Routing sort_pairs(const ExpertsParams& params, Gpu& gpu) {
  const int pairs = params.num_pairs(), experts = params.num_experts;
  const int longest = pairs <= 8 * experts ? 8 : pairs <= 16 * experts ? 16 : 32;
  Sorting sorting{params, gpu.scratch<Member>(pairs), nullptr, longest};
  const int num_spans = sorting.first_span(experts, pairs);
  sorting.spans = gpu.scratch<Span>(num_spans);
  launch(moe_sort_kernel, {experts + 1, kWarpSize}, gpu, sorting);
  return {sorting.members, sorting.spans, num_spans, longest};
}

void multiply(const AnyMatrix& x, const ExpertWeights& weights, const AnyMatrix& out,
              const Routing& routing, Gpu& gpu) {
  if (weights.quantized.words) return multiply({{x, weights.quantized, out}, routing}, gpu);
  multiply(LinearProduct{x, weights.plain, out, routing}, gpu);
}

// Tensor cores take a float32 row as the sum of two in bfloat16. Those keep 16 significant bits,
// which is far more than a 16-bit result shows.
struct Splitting {
  static constexpr int kTerms = 2;

  Matrix<float> whole;
  Matrix<BFloat16> terms;

  FD_SHARED int64_t num_items() const { return whole.rows * whole.cols; }

  __device__ __forceinline__ void process(int64_t item) const {
    const int64_t row = item / whole.cols, col = item - row * whole.cols;
    const float value = whole[row][col];
    // It is cut off, since rounding could overflow.
    const BFloat16 first{static_cast<uint16_t>(bit_cast<uint32_t>(value) >> 16)};
    terms[kTerms * row].set(col, first);
    terms[kTerms * row + 1].set(
        col, from_float<BFloat16>(value == to_float(first) ? 0 : value - to_float(first)));
  }
};

bool splits_hidden(const ExpertsParams& params, const Gpu& gpu) {
  const ExpertWeights& down = params.down;
  return params.x.dtype != DType::kFloat32 &&
         (down.quantized.words ? suits_tensor_cores(DType::kBFloat16, down.quantized, gpu)
                               : suits_tensor_cores(DType::kBFloat16, down.plain, gpu));
}

struct Mixing : ExpertsParams {
  Matrix<float> results;  // of each term of each pair
  int terms;

  FD_SHARED int64_t num_items() const { return out.rows * out.cols; }

  __device__ __forceinline__ void process(int64_t item) const {
    const int64_t token = item / out.cols, col = item - token * out.cols;
    float sum = addend.data ? addend[token].real(col) : 0;
    for (int64_t i = 0; i < top_k(); ++i) {
      if (expert_of(token, i) < 0) continue;
      const int64_t row = (token * top_k() + i) * terms;
      const float result =
          terms == 1 ? results[row][col] : results[row][col] + results[row + 1][col];
      sum = fmaf(weights[token].real(i), result, sum);
    }
    out[token].set_real(col, sum);
  }
};

}  // namespace

void run_cuda(const ExpertsParams& params, Gpu& gpu) {
  const int64_t pairs = params.num_pairs();
  const auto scratch = [&](int64_t rows, int64_t cols, DType dtype = DType::kFloat32) {
    return AnyMatrix{gpu.scratch<char>(rows * cols * size_of(dtype)), dtype, rows, cols, cols};
  };
  Routing up = sort_pairs(params, gpu), down = up;
  up.sharing = params.top_k();
  const AnyMatrix wide = scratch(pairs, 2 * params.width);
  multiply(params.x, params.gate_up, wide, up, gpu);

  AnyMatrix hidden = scratch(pairs, params.width);
  run_cuda(ActivateParams{{wide}, params.activation, true, hidden}, gpu);
  if (splits_hidden(params, gpu)) {
    const AnyMatrix terms = scratch(Splitting::kTerms * pairs, params.width, DType::kBFloat16);
    for_each_item(Splitting{hidden.as<float>(), terms.as<BFloat16>()}, gpu);
    hidden = terms, down.member_rows = Splitting::kTerms;
  }

  const AnyMatrix results = scratch(hidden.rows, params.x.cols);
  multiply(hidden, params.down, results, down, gpu);
  for_each_item(Mixing{params, results.as<float>(), down.member_rows}, gpu);
}

}  // namespace fd
