// How a block of either scan kernel walks a run of tokens in order. It holds 32 rows of one head's
// state in registers. A warp has 8 rows, and a lane 16 bytes of each 512.
#pragma once

#include "cuda/math.cuh"
#include "cuda/quad.cuh"
#include "cuda/reduce.cuh"
#include "ops/mamba/scan.h"

namespace fd::scan {

inline constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
inline constexpr int kWarpRows = 8, kBlockRows = kWarps * kWarpRows;
inline constexpr int kWarpCols = kWarpSize * kQuad;
inline constexpr int kStagedTokens = 16;
inline constexpr int kBlocksPerMultiprocessor = 4;
static_assert(ScanParams::kMostStateSize == 2 * kWarpCols);
static_assert(kBlockRows == kWarpSize, "a warp stages a token's inputs, a lane for each row");

// The tokens being scanned. Staging them together pays the latency of memory once for all.
template <class T, int kQuads>
struct Stage {
  Quad<T> b[kStagedTokens][kQuads][kWarpSize], c[kStagedTokens][kQuads][kWarpSize];
  alignas(16) float input[kStagedTokens][kBlockRows];  // step * x
  float y[kStagedTokens][kBlockRows];                  // D * x, until the scan adds its part
  float decay[kStagedTokens];
};

// What a block works on: some rows of a head's state, for the run of tokens with that number.
struct Tile {
  int64_t run, head, group, first_row;

  static int64_t count(const ScanParams& params, int64_t runs) {
    return runs * params.heads() * ceil_div(params.head_size(), kBlockRows);
  }

  __device__ __forceinline__ static Tile of_block(const ScanParams& params) {
    // The grid fits 32 bits, and 64-bit division is slow.
    const unsigned tiles = ceil_div(params.head_size(), kBlockRows), heads = params.heads();
    const unsigned heads_per_group = heads / static_cast<unsigned>(params.groups());
    const unsigned head = blockIdx.x / tiles % heads;
    return {blockIdx.x / tiles / heads, head, head / heads_per_group,
            int64_t{blockIdx.x % tiles} * kBlockRows};
  }
};

// A thread's part of the tile's state.
template <int kQuads>
using State = Quad<float>[kWarpRows][kQuads];

// Sums each of a lane's values over the warp. Lane 4 i gets sum i. Each of the first rounds hands
// half of the values to a partner, so eight sums take 9 shuffles and not 40.
__device__ __forceinline__ float sum_rows(float (&values)[kWarpRows]) {
#pragma unroll
  for (int half = kWarpRows / 2; half > 0; half /= 2) {
    const int distance = half * (kWarpSize / kWarpRows);
    const bool is_upper = lane_idx() & distance;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      // Choosing between the elements themselves would index the array, and put it in memory.
      const float low = values[i], high = values[i + half];
      const float kept = is_upper ? high : low, given = is_upper ? low : high;
      values[i] = kept + from_lane(lane_idx() ^ distance, given);
    }
  }
  return warp_reduce(values[0], Sum{}, kWarpSize / kWarpRows);
}

template <bool kWhole, class T, int kQuads>
__device__ __forceinline__ void stage(const ScanParams& params, const Tile& tile, int64_t token,
                                      Stage<T, kQuads>& staged, int i) {
  const int64_t head = tile.head, row = tile.first_row + lane_idx();
  Quad<T> b[kQuads], c[kQuads];
#pragma unroll
  for (int part = 0; part < kQuads; ++part) {
    const int col = part * kWarpCols + lane_idx() * kQuad;
    b[part] = load_quad<kWhole>(params.b[token][tile.group].as<T>(), col);
    c[part] = load_quad<kWhole>(params.c[token][tile.group].as<T>(), col);
  }
  const T x = row < params.head_size() ? params.x[token][head].as<T>()[row] : T{};
  const float step = params.clip(softplus(params.dt[token].real(head) + params.dt_bias.real(head)));

#pragma unroll
  for (int part = 0; part < kQuads; ++part) {
    staged.b[i][part][lane_idx()] = b[part];
    staged.c[i][part][lane_idx()] = c[part];
  }
  staged.input[i][lane_idx()] = step * to_float(x);
  staged.y[i][lane_idx()] = params.d.real(head) * to_float(x);
  if (lane_idx() == 0) staged.decay[i] = expf(step * params.a.real(head));
}

template <bool kWithOutput, class T, int kQuads>
__device__ __forceinline__ void advance(State<kQuads>& state, Stage<T, kQuads>& staged, int i) {
  const int first_row = warp_idx() * kWarpRows;
  const float decay = staged.decay[i];
  float sums[kWarpRows] = {};
#pragma unroll
  for (int part = 0; part < kQuads; ++part) {
    const Quad<T> b = staged.b[i][part][lane_idx()], c = staged.c[i][part][lane_idx()];
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const float input = staged.input[i][first_row + row];
#pragma unroll
      for (int n = 0; n < kQuad; ++n) {
        float& value = state[row][part].values[n];
        value = fmaf(value, decay, input * b[n]);
        if (kWithOutput) sums[row] = fmaf(value, c[n], sums[row]);
      }
    }
  }
  if (!kWithOutput) return;
  constexpr int kLanesPerRow = kWarpSize / kWarpRows;
  const float sum = sum_rows(sums);
  if (lane_idx() % kLanesPerRow == 0) staged.y[i][first_row + lane_idx() / kLanesPerRow] += sum;
}

// Calls `body(quad, row, col)` for each quad that this thread holds of a head's stored state.
template <int kQuads, class Body>
__device__ __forceinline__ void for_each_quad(const AnyMatrix& of_head, const Tile& tile,
                                              State<kQuads>& state, Body body) {
  const Matrix<float> stored = of_head.as<float>();
  const int64_t first_row = tile.first_row + warp_idx() * kWarpRows;
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    if (first_row + row >= stored.rows) continue;
#pragma unroll
    for (int part = 0; part < kQuads; ++part) {
      body(state[row][part], stored[first_row + row], part * kWarpCols + lane_idx() * kQuad);
    }
  }
}

template <bool kWhole, int kQuads>
__device__ __forceinline__ void load_state(const AnyArray<3>& slot, const Tile& tile,
                                           State<kQuads>& state) {
  for_each_quad(slot[tile.head], tile, state, [](Quad<float>& quad, Vector<float> row, int col) {
    quad = load_quad<kWhole>(row, col);
  });
}

template <bool kWhole, int kQuads>
__device__ __forceinline__ void store_state(const AnyArray<3>& slot, const Tile& tile,
                                            State<kQuads>& state) {
  for_each_quad(slot[tile.head], tile, state, [](Quad<float>& quad, Vector<float> row, int col) {
    store_quad<kWhole>(row, col, quad);
  });
}

template <class T>
__device__ __forceinline__ void write_output(const ScanParams& params, const Tile& tile,
                                             int64_t token, float y) {
  const int64_t row = tile.first_row + lane_idx();
  if (row < params.head_size()) params.out[token][tile.head].as<T>().set(row, from_float<T>(y));
}

template <class T>
__device__ __forceinline__ void write_zeros(const ScanParams& params, const Tile& tile,
                                            const Span& span) {
  for (int64_t token = span.begin + warp_idx(); token < span.end; token += kWarps) {
    write_output<T>(params, tile, token, 0);
  }
}

// Advances the state over the tokens. Without output, it returns the product of their decays.
template <class T, bool kWhole, int kQuads>
__device__ __forceinline__ float walk(const ScanParams& params, const Tile& tile, int64_t begin,
                                      int64_t end, bool with_output, State<kQuads>& state) {
  auto& staged = shared<Stage<T, kQuads>>();
  float decay = 1;
  for (int64_t first = begin; first < end; first += kStagedTokens) {
    const int count = static_cast<int>(lesser<int64_t>(kStagedTokens, end - first));
    for (int i = warp_idx(); i < count; i += kWarps)
      stage<kWhole>(params, tile, first + i, staged, i);
    __syncthreads();
    if (with_output) {
      for (int i = 0; i < count; ++i) advance<true>(state, staged, i);
    } else {
      for (int i = 0; i < count; ++i) advance<false>(state, staged, i), decay *= staged.decay[i];
    }
    // After this a thread touches only the entries of y that it will stage next.
    __syncthreads();
    for (int i = warp_idx(); with_output && i < count; i += kWarps)
      write_output<T>(params, tile, first + i, staged.y[i][lane_idx()]);
  }
  return decay;
}

// Calls `body<T, kQuads, kWhole>()` with the form of a kernel that suits the tensors.
template <class Body>
void with_form(const ScanParams& params, Body body) {
  const bool whole =
      has_whole_quads(params.state) && has_whole_quads(params.b) && has_whole_quads(params.c);
  with_float_type(params.x.dtype, [&]<class T>(T) {
    if (params.state_size() <= kWarpCols) {
      whole ? body.template operator()<T, 1, true>() : body.template operator()<T, 1, false>();
    } else {
      whole ? body.template operator()<T, 2, true>() : body.template operator()<T, 2, false>();
    }
  });
}

// In scan_chunks.cu.
void run_in_chunks(const ScanParams& params, Gpu& gpu);

}  // namespace fd::scan
