// A thread takes four pairs of channels: a quad from each half of a head.
#include "cuda/launch.cuh"
#include "ops/layers/gpu_biased.cuh"
#include "ops/layers/split_heads.h"

namespace fd {
namespace {

constexpr int kThreads = 256;

template <class T, bool kWhole>
__global__ void __launch_bounds__(kThreads) split_heads_kernel(FD_PARAMS SplitHeadsParams params) {
  wait_for_kernel_before();
  const int64_t head_quads = ceil_div(params.half_size(), kQuad);
  const int64_t quads = params.num_heads() * head_quads;
  for (int64_t quad = grid_thread(); quad < quads; quad += grid_threads()) {
    const SplitHeadsParams::Head head = params.head(quad / head_quads);
    const int64_t at = quad % head_quads * kQuad;
    Quad<float> first = load_biased<T, kWhole>(head.first, at);
    Quad<float> second = load_biased<T, kWhole>(head.second, at);
    const Quad<float> cos = load_quad<kWhole>(head.cos.as<float>(), at);
    const Quad<float> sin = load_quad<kWhole>(head.sin.as<float>(), at);
    Quad<T> first_out, second_out;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (head.cos.data) turn(first.values[i], second.values[i], cos[i], sin[i]);
      first_out.values[i] = from_float<T>(first[i]);
      second_out.values[i] = from_float<T>(second[i]);
    }
    store_quad<kWhole>(head.first_out.as<T>(), at, first_out);
    store_quad<kWhole>(head.second_out.as<T>(), at, second_out);
  }
}

}  // namespace

void run_cuda(const SplitHeadsParams& params, Gpu& gpu) {
  const bool whole = params.head_size() % (2 * kQuad) == 0 && !params.pairs_neighbours &&
                     has_whole_quads(params.qkv) && has_whole_quads(params.cos) &&
                     has_whole_quads(params.sin) && has_whole_quads(params.q) &&
                     has_whole_quads(params.k) && has_whole_quads(params.v);
  const int64_t quads = params.num_heads() * ceil_div(params.half_size(), kQuad);
  with_float_type(params.q.dtype, [&]<class T>(T) {
    launch_early(whole ? split_heads_kernel<T, true> : split_heads_kernel<T, false>,
                 {blocks_for(quads, kThreads, gpu), kThreads}, gpu, params);
  });
}

}  // namespace fd
