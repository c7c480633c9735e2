// A block holds 32 rows of one head's state in registers for the whole of one sequence, so the
// state is read once and written once. A warp has 8 rows, and a lane 16 bytes of each 512.
//
// Decode is bound by that traffic. A thread issues all its loads of the state before it needs any,
// which puts 16 KB in flight for each block at N = 128, and 64 KB for a multiprocessor.
#include "cuda/quad.cuh"
#include "cuda/reduce.cuh"
#include "ops/mamba/scan.h"

namespace fd {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kWarpRows = 8, kBlockRows = kWarps * kWarpRows;
constexpr int kWarpCols = kWarpSize * kQuad;
constexpr int kChunkTokens = 16;
constexpr int kBlocksPerMultiprocessor = 4;
static_assert(kBlockRows == kWarpSize, "a warp stages a token's inputs, a lane for each row");

// The tokens being scanned. Staging them together pays the latency of memory once a chunk.
template <class T, int kQuads>
struct Chunk {
  Quad<T> b[kChunkTokens][kQuads][kWarpSize], c[kChunkTokens][kQuads][kWarpSize];
  alignas(16) float input[kChunkTokens][kBlockRows];  // step * x
  float y[kChunkTokens][kBlockRows];                  // D * x, until the scan adds its part
  float decay[kChunkTokens];
};

// What a block works on.
struct Tile {
  Span span;
  int64_t head, group, first_row;
};

__device__ __forceinline__ float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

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
                                      Chunk<T, kQuads>& chunk, int i) {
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
    chunk.b[i][part][lane_idx()] = b[part];
    chunk.c[i][part][lane_idx()] = c[part];
  }
  chunk.input[i][lane_idx()] = step * to_float(x);
  chunk.y[i][lane_idx()] = params.d.real(head) * to_float(x);
  if (lane_idx() == 0) chunk.decay[i] = expf(step * params.a.real(head));
}

template <class T, int kQuads>
__device__ __forceinline__ void advance(Quad<float> (&state)[kWarpRows][kQuads],
                                        Chunk<T, kQuads>& chunk, int i) {
  const int first_row = warp_idx() * kWarpRows;
  const float decay = chunk.decay[i];
  float sums[kWarpRows] = {};
#pragma unroll
  for (int part = 0; part < kQuads; ++part) {
    const Quad<T> b = chunk.b[i][part][lane_idx()], c = chunk.c[i][part][lane_idx()];
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      const float input = chunk.input[i][first_row + row];
#pragma unroll
      for (int n = 0; n < kQuad; ++n) {
        float& value = state[row][part].values[n];
        value = fmaf(value, decay, input * b[n]);
        sums[row] = fmaf(value, c[n], sums[row]);
      }
    }
  }
  constexpr int kLanesPerRow = kWarpSize / kWarpRows;
  const float sum = sum_rows(sums);
  if (lane_idx() % kLanesPerRow == 0) chunk.y[i][first_row + lane_idx() / kLanesPerRow] += sum;
}

// Calls `body(quad, row, col)` for each quad that this thread holds of the tensor's rows.
template <int kQuads, class Body>
__device__ __forceinline__ void for_each_quad(const ScanParams& params, const Tile& tile,
                                              Quad<float> (&state)[kWarpRows][kQuads], Body body) {
  const Matrix<float> stored = params.state[tile.span.slot][tile.head].as<float>();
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

template <class T, int kQuads, bool kWhole>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor / kQuads)
    scan_kernel(FD_PARAMS ScanParams params) {
  // The grid fits 32 bits, and 64-bit division is slow.
  const unsigned tiles = ceil_div(params.head_size(), kBlockRows), heads = params.heads();
  const unsigned heads_per_group = heads / static_cast<unsigned>(params.groups());
  const unsigned head = blockIdx.x / tiles % heads;
  const Tile tile{params.sequences.span(blockIdx.x / tiles / heads), head, head / heads_per_group,
                  int64_t{blockIdx.x % tiles} * kBlockRows};
  const Span& span = tile.span;
  const auto write_output = [&](int64_t token, float y) {
    const int64_t row = tile.first_row + lane_idx();
    if (row < params.head_size()) params.out[token][head].as<T>().set(row, from_float<T>(y));
  };
  if (!span.is_live()) {
    for (int64_t token = span.begin + warp_idx(); token < span.end; token += kWarps) {
      write_output(token, 0);
    }
    return;
  }

  Quad<float> state[kWarpRows][kQuads] = {};
  if (span.past > 0) {
    for_each_quad(params, tile, state, [](Quad<float>& quad, Vector<float> row, int col) {
      quad = load_quad<kWhole>(row, col);
    });
  }
  auto& chunk = shared<Chunk<T, kQuads>>();
  for (int64_t first = span.begin; first < span.end; first += kChunkTokens) {
    const int count = static_cast<int>(lesser<int64_t>(kChunkTokens, span.end - first));
    for (int i = warp_idx(); i < count; i += kWarps)
      stage<kWhole>(params, tile, first + i, chunk, i);
    __syncthreads();
    for (int i = 0; i < count; ++i) advance(state, chunk, i);
    // After this a thread touches only the entries of y that it will stage next.
    __syncthreads();
    for (int i = warp_idx(); i < count; i += kWarps)
      write_output(first + i, chunk.y[i][lane_idx()]);
  }
  for_each_quad(params, tile, state, [](Quad<float>& quad, Vector<float> row, int col) {
    store_quad<kWhole>(row, col, quad);
  });
}

template <class T, int kQuads>
auto choose_kernel(const ScanParams& params) {
  const bool whole =
      has_whole_quads(params.state) && has_whole_quads(params.b) && has_whole_quads(params.c);
  return whole ? scan_kernel<T, kQuads, true> : scan_kernel<T, kQuads, false>;
}

}  // namespace

void run_cuda(const ScanParams& params, Gpu& gpu) {
  static_assert(ScanParams::kMostStateSize == 2 * kWarpCols);
  const int64_t blocks =
      params.sequences.num_spans() * params.heads() * ceil_div(params.head_size(), kBlockRows);
  with_float_type(params.x.dtype, [&]<class T>(T) {
    launch(params.state_size() <= kWarpCols ? choose_kernel<T, 1>(params)
                                            : choose_kernel<T, 2>(params),
           {blocks, kThreads}, gpu, params);
  });
}

}  // namespace fd
