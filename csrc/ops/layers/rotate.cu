// A thread turns four pairs of channels: a quad from each half of a head.
#include "cuda/launch.cuh"
#include "cuda/quad.cuh"
#include "ops/layers/rotate.h"

namespace fd {
namespace {

constexpr int kThreads = 256;

template <class T, bool kWhole>
__global__ void __launch_bounds__(kThreads) rotate_kernel(FD_PARAMS RotateParams params) {
  const int64_t head_quads = ceil_div(params.pairs_per_head(), kQuad);
  const int64_t quads = params.num_heads() * head_quads;
  for (int64_t quad = grid_thread(); quad < quads; quad += grid_threads()) {
    const RotateParams::Head head = params.head(quad / head_quads);
    const int64_t at = quad % head_quads * kQuad;
    const Quad<T> first = load_quad<kWhole>(head.first.as<T>(), at);
    const Quad<T> second = load_quad<kWhole>(head.second.as<T>(), at);
    const Quad<float> cos = load_quad<kWhole>(head.cos.as<float>(), at);
    const Quad<float> sin = load_quad<kWhole>(head.sin.as<float>(), at);
    Quad<T> new_first, new_second;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      new_first.values[i] = from_float<T>(first[i] * cos[i] - second[i] * sin[i]);
      new_second.values[i] = from_float<T>(second[i] * cos[i] + first[i] * sin[i]);
    }
    store_quad<kWhole>(head.first.as<T>(), at, new_first);
    store_quad<kWhole>(head.second.as<T>(), at, new_second);
  }
}

}  // namespace

void run_cuda(const RotateParams& params, Gpu& gpu) {
  const bool whole =
      has_whole_quads(params.x) && has_whole_quads(params.cos) && has_whole_quads(params.sin);
  const int64_t quads = params.num_heads() * ceil_div(params.pairs_per_head(), kQuad);
  with_float_type(params.x.dtype, [&]<class T>(T) {
    launch(whole ? rotate_kernel<T, true> : rotate_kernel<T, false>,
           {blocks_for(quads, kThreads, gpu), kThreads}, gpu, params);
  });
}

}  // namespace fd
