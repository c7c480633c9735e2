// A block normalises one group. It gates twice, since the second read comes from the L1 cache.
#include "cuda/math.cuh"
#include "cuda/quad.cuh"
#include "cuda/reduce.cuh"
#include "ops/mamba/norm.h"

namespace fd {
namespace {

constexpr int kMostThreads = 512;

template <class T, bool kWhole>
__device__ __forceinline__ Quad<float> load_gated(const NormParams::Group& group, int64_t at) {
  const Quad<T> x = load_quad<kWhole>(group.x.as<T>(), at);
  const Quad<T> gate = load_quad<kWhole>(group.gate.as<T>(), at);
  Quad<float> gated;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) gated.values[i] = group.gate.data ? x[i] * silu(gate[i]) : x[i];
  return gated;
}

template <class T, bool kWhole>
__global__ void __launch_bounds__(kMostThreads) norm_kernel(FD_PARAMS NormParams params) {
  wait_for_kernel_before();
  const NormParams::Group group = params.group(blockIdx.x);
  const int64_t size = params.group_size, first = threadIdx.x * kQuad, step = blockDim.x * kQuad;

  float squares = 0;
  for (int64_t at = first; at < size; at += step) {
    const Quad<float> gated = load_gated<T, kWhole>(group, at);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) squares = fmaf(gated[i], gated[i], squares);
  }
  const float scale = 1 / sqrtf(block_reduce(squares, Sum{}) / size + params.eps);

  for (int64_t at = first; at < size; at += step) {
    const Quad<float> gated = load_gated<T, kWhole>(group, at);
    Quad<T> out;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const float weight = kWhole || at + i < size ? group.weight.real(at + i) : 0;
      out.values[i] = from_float<T>(gated[i] * scale * weight);
    }
    store_quad<kWhole>(group.out.as<T>(), at, out);
  }
}

}  // namespace

void run_cuda(const NormParams& params, Gpu& gpu) {
  // Up to two quads a thread. The batch has no say, or it would change the order of the sum.
  int threads = kWarpSize;
  while (threads < kMostThreads && threads * 2 * kQuad < params.group_size) threads *= 2;
  const bool whole = params.group_size % kQuad == 0 && has_whole_quads(params.x) &&
                     has_whole_quads(params.gate) && has_whole_quads(params.out);
  with_float_type(params.x.dtype, [&]<class T>(T) {
    launch_early(whole ? norm_kernel<T, true> : norm_kernel<T, false>,
                 {params.num_groups(), threads}, gpu, params);
  });
}

}  // namespace fd
