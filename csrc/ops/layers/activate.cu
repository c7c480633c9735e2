// A thread takes a quad of the output.
#include "cuda/launch.cuh"
#include "cuda/math.cuh"
#include "ops/layers/activate.h"
#include "ops/layers/gpu_biased.cuh"

namespace fd {
namespace {

constexpr int kThreads = 256;

template <class T, bool kWhole>
__global__ void __launch_bounds__(kThreads) activate_kernel(FD_PARAMS ActivateParams params) {
  wait_for_kernel_before();
  const int64_t row_quads = ceil_div(params.out.cols, kQuad);
  for (int64_t quad = grid_thread(); quad < params.out.rows * row_quads; quad += grid_threads()) {
    const int64_t row = quad / row_quads, at = quad % row_quads * kQuad;
    const Quad<float> x = load_biased<T, kWhole>(params.input(row), at);
    const Quad<float> linear = load_biased<T, kWhole>(params.linear(row), at);
    Quad<T> out;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const float value = activated(params.activation, x[i], FastExp{});
      out.values[i] = from_float<T>(params.gated ? value * linear[i] : value);
    }
    store_quad<kWhole>(params.out.as<T>()[row], at, out);
  }
}

}  // namespace

void run_cuda(const ActivateParams& params, Gpu& gpu) {
  const bool whole = has_whole_quads(params.x) && has_whole_quads(params.out);
  const int64_t quads = params.out.rows * ceil_div(params.out.cols, kQuad);
  with_float_type(params.out.dtype, [&]<class T>(T) {
    launch_early(whole ? activate_kernel<T, true> : activate_kernel<T, false>,
                 {blocks_for(quads, kThreads, gpu), kThreads}, gpu, params);
  });
}

}  // namespace fd
