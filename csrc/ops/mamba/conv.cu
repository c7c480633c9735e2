// A thread convolves one channel over one piece, with its taps and latest inputs in registers.
#include "cuda/launch.cuh"
#include "cuda/math.cuh"
#include "ops/mamba/conv.h"

namespace fd {
namespace {

constexpr int kThreads = 128, kTileRows = 32, kLoadsInFlight = 8;

// A kernel with fewer than kTaps taps uses the last of these, so that every index is a constant.
template <int kTaps>
struct Window {
  float inputs[kTaps] = {};

  __device__ __forceinline__ void push(float input) {
#pragma unroll
    for (int i = 1; i < kTaps; ++i) inputs[i - 1] = inputs[i];
    inputs[kTaps - 1] = input;
  }
};

template <class T, int kTaps>
__device__ __forceinline__ void convolve(const ConvParams& params, const Pieces::Piece& piece,
                                         int64_t channel) {
  const Span& span = piece.span;
  const Matrix<T> x = params.x.as<T>(), out = params.out.as<T>();
  if (!span.is_live()) {
    for (int64_t row = piece.begin; row < piece.end; ++row) out[row].set(channel, T{});
    return;
  }
  const Vector<T> state = params.state[span.slot][channel].as<T>();
  const int unused = kTaps - params.taps();

  Window<kTaps> window;
#pragma unroll
  for (int i = 1; i < kTaps; ++i) {
    if (i <= unused) continue;
    if (!piece.is_head()) {
      window.inputs[i] = to_float(x[piece.begin - kTaps + i][channel]);
    } else if (span.past > 0) {
      window.inputs[i] = to_float(state[i - 1 - unused]);
    }
  }
  float weights[kTaps];
#pragma unroll
  for (int i = 0; i < kTaps; ++i) {
    weights[i] = i < unused ? 0 : params.weight[channel].real(i - unused);
  }
  const float bias = params.bias.data ? params.bias.real(channel) : 0;

  for (int64_t first = piece.begin; first < piece.end; first += kLoadsInFlight) {
    T held[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i < piece.end) held[i] = x[first + i][channel];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i >= piece.end) break;
      window.push(to_float(held[i]));
      float sum = bias;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        if (tap >= unused) sum = fmaf(weights[tap], window.inputs[tap], sum);
      }
      out[first + i].set(channel, from_float<T>(params.silu ? silu(sum) : sum));
    }
  }

  if (!piece.is_head()) return;
  for (int64_t row = greater(piece.end, span.end - state.size); row < span.end; ++row) {
    window.push(to_float(x[row][channel]));
  }
#pragma unroll
  for (int i = 1; i < kTaps; ++i) {
    if (i > unused) state.set(i - 1 - unused, from_float<T>(window.inputs[i]));
  }
}

template <class T, int kTaps>
__global__ void __launch_bounds__(kThreads, 4) conv_kernel(FD_PARAMS ConvParams params) {
  const auto strips = static_cast<unsigned>(ceil_div(params.x.cols, kThreads));
  const Pieces::Piece piece = params.pieces<kTileRows>()[blockIdx.x / strips];
  const int64_t channel = int64_t{blockIdx.x % strips} * kThreads + threadIdx.x;
  if (!piece.is_empty() && channel < params.x.cols) convolve<T, kTaps>(params, piece, channel);
}

}  // namespace

void run_cuda(const ConvParams& params, Gpu& gpu) {
  const int64_t blocks = params.pieces<kTileRows>().size() * ceil_div(params.x.cols, kThreads);
  with_float_type(params.x.dtype, [&]<class T>(T) {
    launch(params.taps() <= 4 ? conv_kernel<T, 4> : conv_kernel<T, ConvParams::kMostTaps>,
           {blocks, kThreads}, gpu, params);
  });
}

}  // namespace fd
