// `linear` on the tensor cores. Weights are the 16-row operand, and rows of x the 8-column one.
//
// A dot product's terms may go in any order that both sides agree on, so a lane takes a plain chunk
// of each, straight from global memory. A block's warps take runs of the inputs in turn, and then
// add their sums in order. That order is the same for every size of tile, and so for any batch.
#include "cuda/copy_rows.cuh"
#include "cuda/tensor_cores.cuh"
#include "ops/linear/linear.cuh"

namespace fd {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kTileOutputs = 16, kTileRows = 8;
constexpr int kStep = 4 * kChunk, kRun = 4 * kStep;  // of inputs; four lanes read a step of a row
constexpr int64_t kMostInputs = 1 << 30;

__device__ __forceinline__ int lane_col() { return lane_idx() % 4 * kChunk; }

// A lane's chunks of every eighth row of a matrix. The last row stands in for those past it, whose
// sums are never written.
template <class T, int kRows>
struct Chunks {
  const T* rows[kRows];

  __device__ __forceinline__ Chunks(const AnyMatrix& matrix, int64_t first_row) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = lesser(first_row + 8 * i + lane_idx() / 4, matrix.rows - 1);
      rows[i] = matrix.as<const T>()[row].data + lane_col();
    }
  }

  __device__ __forceinline__ Fragment at(int row, int col) const {
    return load(reinterpret_cast<const Fragment*>(rows[row] + col));
  }
};

// Adds up the warps' sums for one tile of outputs. Each of the first warps writes a tile of rows.
template <class T, int kRowTiles>
__device__ __forceinline__ void write_sums(const Sums (&sums)[kRowTiles], const AnyMatrix& out,
                                           int64_t first_row, int64_t first_output) {
  static_assert(kRowTiles <= kWarps);
  auto& of_warp = shared<Sums[kWarps][kRowTiles][kWarpSize]>();
#pragma unroll
  for (int tile = 0; tile < kRowTiles; ++tile) of_warp[warp_idx()][tile][lane_idx()] = sums[tile];
  __syncthreads();
  if (warp_idx() >= kRowTiles) return;
  Sums total{};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const Sums part = of_warp[warp][warp_idx()][lane_idx()];
#pragma unroll
    for (int i = 0; i < 4; ++i) total.values[i] += part.values[i];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t row = first_row + warp_idx() * kTileRows + lane_idx() % 4 * 2 + i % 2;
    const int64_t output = first_output + lane_idx() / 4 + i / 2 * 8;
    if (row < out.rows && output < out.cols) {
      out.as<T>()[row].set(output, from_float<T>(total.values[i]));
    }
  }
}

template <class T, int kOutputTiles, int kRowTiles, int kStepsInFlight>
__global__ void __launch_bounds__(kThreads, kOutputTiles == 1 ? 2 : 1)
    linear_mma_kernel(FD_PARAMS LinearLaunch params) {
  // Neighbouring blocks take the same outputs, and so find their weights in the cache.
  const unsigned row_blocks = ceil_div(params.x.rows, kRowTiles * kTileRows);
  const int64_t first_row = int64_t{blockIdx.x % row_blocks} * kRowTiles * kTileRows;
  const int64_t first_output = int64_t{blockIdx.x / row_blocks} * kOutputTiles * kTileOutputs;
  const Chunks<T, 2 * kOutputTiles> weights(params.by_output, first_output);
  const Chunks<T, kRowTiles> x(params.x, first_row);

  const int cols = static_cast<int>(params.x.cols);
  Sums sums[kOutputTiles][kRowTiles] = {};
#pragma unroll 1
  for (int col = warp_idx() * kRun; col < cols;) {
    Fragment left[kStepsInFlight][2 * kOutputTiles], right[kStepsInFlight][kRowTiles];
    const auto load_steps = [&](bool are_whole) {
#pragma unroll
      for (int step = 0; step < kStepsInFlight; ++step) {
        const int at = col + step * kStep;
        const bool exists = are_whole || at + lane_col() < cols;
#pragma unroll
        for (int i = 0; i < 2 * kOutputTiles; ++i)
          left[step][i] = exists ? weights.at(i, at) : Fragment{};
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i) right[step][i] = exists ? x.at(i, at) : Fragment{};
      }
    };
    // The usual case gets code of its own, with no branch between its loads.
    col + kStepsInFlight* kStep <= cols ? load_steps(true) : load_steps(false);
#pragma unroll
    for (int step = 0; step < kStepsInFlight; ++step) {
#pragma unroll
      for (int i = 0; i < 2 * kOutputTiles; ++i) {
        const int tile = i / 2, word = i % 2 * 2;  // a product takes half of each chunk
        const uint32_t *top = left[step][2 * tile].words + word,
                       *bottom = left[step][2 * tile + 1].words + word;
        const Fragment square{top[0], bottom[0], top[1], bottom[1]};
#pragma unroll
        for (int j = 0; j < kRowTiles; ++j) {
          const uint32_t* row = right[step][j].words + word;
          sums[tile][j] = mma<T>(square, row[0], row[1], sums[tile][j]);
        }
      }
    }
    col += kStepsInFlight * kStep;
    if (col % kRun == 0) col += (kWarps - 1) * kRun;
  }
#pragma unroll
  for (int tile = 0; tile < kOutputTiles; ++tile) {
    if (tile > 0) __syncthreads();  // the last tile's sums have been read
    write_sums<T>(sums[tile], params.out, first_row, first_output + tile * kTileOutputs);
  }
}

template <class T, int kOutputTiles, int kRowTiles, int kStepsInFlight>
void launch_tiles(const LinearLaunch& plan, Gpu& gpu) {
  const int64_t blocks = ceil_div(plan.out.rows, kRowTiles * kTileRows) *
                         ceil_div(plan.out.cols, kOutputTiles * kTileOutputs);
  launch(linear_mma_kernel<T, kOutputTiles, kRowTiles, kStepsInFlight>, {blocks, kThreads}, gpu,
         plan);
}

// Each block reads its rows of x from the L2 cache, so more rows call for more outputs a block, as
// long as the blocks still fill the card.
template <class T>
void launch_linear(const LinearLaunch& plan, Gpu& gpu) {
  if (plan.x.rows <= 16) return launch_tiles<T, 1, 2, 4>(plan, gpu);
  if (plan.x.rows <= 32) return launch_tiles<T, 2, 4, 4>(plan, gpu);
  const int64_t largest_tiles = ceil_div(plan.out.rows, 64) * ceil_div(plan.out.cols, 64);
  if (2 * largest_tiles <= gpu.limits().multiprocessors) return launch_tiles<T, 2, 8, 2>(plan, gpu);
  launch_tiles<T, 4, 8, 1>(plan, gpu);
}

struct LinearRowsCopy {
  AnyMatrix from, to;

  FD_SHARED int64_t num_copies() const { return to.rows; }
  FD_SHARED int64_t row_bytes() const { return to.cols * size_of(to.dtype); }
  FD_SHARED RowCopy copy(int64_t row) const { return {from[row], to[row]}; }
};

}  // namespace

bool multiply_on_tensor_cores(LinearLaunch plan, Gpu& gpu) {
  const AnyMatrix x = plan.x;
  if (!uses_tensor_cores(x.dtype, gpu) || !has_whole_chunks(plan.by_output) || x.cols == 0 ||
      x.cols > kMostInputs) {
    return false;
  }
  // Leaving such rows to the plain kernel would make their bits depend on where they lie.
  if (!has_whole_chunks(x)) {
    plan.x = {gpu.scratch<char>(x.rows * x.cols * size_of(x.dtype)), x.dtype, x.rows, x.cols,
              x.cols};
    copy_rows(LinearRowsCopy{x, plan.x}, gpu);
  }
  x.dtype == DType::kFloat16 ? launch_linear<Float16>(plan, gpu)
                             : launch_linear<BFloat16>(plan, gpu);
  return true;
}

}  // namespace fd
