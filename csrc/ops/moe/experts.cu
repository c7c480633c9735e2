// The pairs are sorted by expert on the device, so every grid's size is known without a sync. Each
// product then has blocks for each place in that order, of which only a tile's first does any work.
#include "cuda/for_each.cuh"
#include "ops/linear/warp_product.cuh"
#include "ops/moe/experts.h"

namespace fd {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize;

struct alignas(16) Member {
  int pair, token, expert;
  int tile_rows;  // of the tile that starts here, or 0
};

struct Sorting : ExpertsParams {
  Member* members;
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
    if (params.expert_of(pair / top_k, pair % top_k) != expert) continue;
    const bool starts_tile = expert >= 0 && place % kWarpProductRows == 0;
    const int rows = starts_tile ? lesser(count - place, kWarpProductRows) : 0;
    store(params.members + before + place++, Member{pair, pair / top_k, expert, rows});
  }
}

struct Product {
  const Member* members;
  AnyMatrix x;
  bool is_by_token;  // or x has a row for each pair, as the output does
  AnyArray<3> weights;
  Matrix<float> out;
};

template <class X, class Weight, bool kWhole>
__global__ void __launch_bounds__(kThreads, kWhole ? 6 : 3)
    moe_linear_kernel(FD_PARAMS Product params) {
  // Neighbouring blocks take the same outputs, and so find their weights in the cache.
  const unsigned places = params.out.rows;
  const Member* const tile = params.members + blockIdx.x % places;
  const Member head = load(tile);
  const int64_t output = int64_t{blockIdx.x / places} * kWarps + warp_idx();
  if (head.tile_rows == 0 || output >= params.out.cols) return;
  multiply_rows<kWhole>(
      params.weights[head.expert].template as<Weight>()[output], head.tile_rows,
      [&](int i) {
        return params.x.as<X>()[load(params.is_by_token ? &tile[i].token : &tile[i].pair)];
      },
      [&](int i, float sum) { params.out[load(&tile[i].pair)].set(output, sum); });
}

template <class X, class Weight>
void launch_product(const Product& product, Gpu& gpu) {
  const bool is_whole = has_whole_quads(product.x) && has_whole_quads(product.weights);
  const int64_t blocks = product.out.rows * ceil_div(product.out.cols, kWarps);
  launch(is_whole ? moe_linear_kernel<X, Weight, true> : moe_linear_kernel<X, Weight, false>,
         {blocks, kThreads}, gpu, product);
}

void multiply(const Product& product, Gpu& gpu) {
  with_float_type(product.weights.dtype, [&]<class Weight>(Weight) {
    if (product.x.dtype == DType::kFloat32) return launch_product<float, Weight>(product, gpu);
    launch_product<Weight, Weight>(product, gpu);
  });
}

struct Mixing : ExpertsParams {
  Matrix<float> results;  // of each pair

  FD_SHARED int64_t num_items() const { return out.rows * out.cols; }

  __device__ __forceinline__ void process(int64_t item) const {
    const int64_t token = item / out.cols, col = item - token * out.cols;
    float sum = addend.data ? addend[token].real(col) : 0;
    for (int64_t i = 0; i < top_k(); ++i) {
      if (expert_of(token, i) < 0) continue;
      sum = fmaf(weights[token].real(i), results[token * top_k() + i][col], sum);
    }
    out[token].set_real(col, sum);
  }
};

}  // namespace

void run_cuda(const ExpertsParams& params, Gpu& gpu) {
  const int64_t pairs = params.num_pairs();
  const auto scratch = [&](int64_t cols) {
    return float_matrix(gpu.scratch<float>(pairs * cols), pairs, cols);
  };
  Member* const members = gpu.scratch<Member>(pairs);
  const AnyMatrix wide = scratch(2 * params.width), hidden = scratch(params.width);
  const Matrix<float> results = scratch(params.x.cols).as<float>();

  launch(moe_sort_kernel, {params.num_experts + 1, kWarpSize}, gpu, Sorting{params, members});
  multiply({members, params.x, true, params.gate_up.plain, wide.as<float>()}, gpu);
  run_cuda(ActivateParams{{wide}, params.activation, true, hidden}, gpu);
  multiply({members, hidden, false, params.down.plain, results}, gpu);
  for_each_item(Mixing{params, results}, gpu);
}

}  // namespace fd
