// A block takes a row. Each thread reads back only quads that it wrote itself, from the cache.
#include "cuda/reduce.cuh"
#include "ops/layers/add_norm.h"
#include "ops/layers/gpu_biased.cuh"

namespace fd {
namespace {

constexpr int kMostThreads = 512;

template <class T, class Residual, bool kWhole>
__global__ void __launch_bounds__(kMostThreads) add_norm_kernel(FD_PARAMS AddNormParams params) {
  wait_for_kernel_before();
  const Vector<Residual> residual = params.residual.as<Residual>()[blockIdx.x];
  const BiasedRow update = params.update[blockIdx.x];
  const int64_t size = residual.size, first = threadIdx.x * kQuad, step = blockDim.x * kQuad;

  float total = 0;
  for (int64_t at = first; at < size; at += step) {
    Quad<Residual> sum = load_quad<kWhole>(residual, at);
    const Quad<float> added = load_biased<T, kWhole>(update, at);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      sum.values[i] = from_float<Residual>(sum[i] + added[i]);
      total += sum[i];
    }
    if (update.values.data) store_quad<kWhole>(residual, at, sum);
  }
  const float mean = params.subtracts_mean ? block_reduce(total, Sum{}) / size : 0;

  float squares = 0;
  for (int64_t at = first; at < size; at += step) {
    const Quad<Residual> sum = load_quad<kWhole>(residual, at);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (kWhole || at + i < size) squares = fmaf(sum[i] - mean, sum[i] - mean, squares);
    }
  }
  const float scale = 1 / sqrtf(block_reduce(squares, Sum{}) / size + params.eps);

  for (int64_t at = first; at < size; at += step) {
    const Quad<Residual> sum = load_quad<kWhole>(residual, at);
    const Quad<T> weight = load_quad<kWhole>(params.weight.as<T>(), at);
    const Quad<T> bias = load_quad<kWhole>(params.bias.as<T>(), at);
    Quad<T> out;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      out.values[i] =
          from_float<T>((sum[i] - mean) * scale * (weight[i] + params.weight_offset) + bias[i]);
    }
    store_quad<kWhole>(params.out.as<T>()[blockIdx.x], at, out);
  }
}

template <class T, class Residual>
void launch_add_norm(const AddNormParams& params, Gpu& gpu) {
  // Up to two quads a thread. The batch has no say, or it would change the order of the sums.
  int threads = kWarpSize;
  while (threads < kMostThreads && threads * 2 * kQuad < params.out.cols) threads *= 2;
  const bool whole = has_whole_quads(params.residual) && has_whole_quads(params.update) &&
                     has_whole_quads(params.weight) && has_whole_quads(params.bias) &&
                     has_whole_quads(params.out);
  launch_early(whole ? add_norm_kernel<T, Residual, true> : add_norm_kernel<T, Residual, false>,
               {params.out.rows, threads}, gpu, params);
}

}  // namespace

void run_cuda(const AddNormParams& params, Gpu& gpu) {
  with_float_type(params.out.dtype, [&]<class T>(T) {
    if (params.residual.dtype == DType::kFloat32) return launch_add_norm<T, float>(params, gpu);
    launch_add_norm<T, T>(params, gpu);
  });
}

}  // namespace fd
