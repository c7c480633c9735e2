// `linear` on the tensor cores. A lane takes its chunks straight from global memory, and a block's
// warps take runs of the inputs in turn. The order of a sum is the same for every size of tile, and
// so for any batch.
#include "cuda/copy_rows.cuh"
#include "ops/linear/linear.cuh"
#include "ops/linear/mma_tiles.cuh"

namespace fd {
namespace {

constexpr int kRun = 4 * kStep;
constexpr int64_t kMostInputs = 1 << 30;

template <class T, int kOutputTiles, int kRowTiles, int kStepsInFlight>
__global__ void __launch_bounds__(kMmaThreads, kOutputTiles == 1 ? 2 : 1)
    linear_mma_kernel(FD_PARAMS LinearProduct params) {
  const RowTile tile(params.routing, params.out.rows, kRowTiles * kTileRows);
  if (tile.rows == 0) return;
  constexpr int kOutputs = kOutputTiles * kTileOutputs;
  const int64_t first_output = int64_t{tile.column} * kOutputs;
  const Chunks<T, 2 * kOutputTiles> weights(params.weights[tile.matrix],
                                            clamped(params.out.cols - first_output, kOutputs),
                                            [&](int i) { return first_output + i; });
  const Chunks<T, kRowTiles> x(params.x, tile);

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
      for (int i = 0; i < kOutputTiles; ++i) {
#pragma unroll
        for (int j = 0; j < kRowTiles; ++j) {
          sums[i][j] = multiply_chunks<T>(left[step][2 * i], left[step][2 * i + 1], right[step][j],
                                          sums[i][j]);
        }
      }
    }
    col += kStepsInFlight * kStep;
    if (col % kRun == 0) col += (kMmaWarps - 1) * kRun;
  }
  write_sums(
      sums, shared<SumsOfWarps<kOutputTiles * kRowTiles>>(), params.out, tile,
      [&](int i, int half) { return first_output + i * kTileOutputs + half * 8 + lane_idx() / 4; });
}

int64_t blocks_of(const LinearProduct& product, int tile_outputs, int tile_rows) {
  return product.routing.tiles(product.out.rows, tile_rows) *
         ceil_div(product.out.cols, tile_outputs);
}

template <class T, int kOutputTiles, int kRowTiles, int kStepsInFlight>
void launch_tiles(const LinearProduct& product, Gpu& gpu) {
  const int64_t blocks = blocks_of(product, kOutputTiles * kTileOutputs, kRowTiles * kTileRows);
  launch(linear_mma_kernel<T, kOutputTiles, kRowTiles, kStepsInFlight>, {blocks, kMmaThreads}, gpu,
         product);
}

// Each block reads its rows of x from the L2 cache, so more rows call for more outputs a block, as
// long as the blocks still fill the card.
template <class T>
void launch_linear(const LinearProduct& product, Gpu& gpu) {
  const int64_t rows = product.routing.tallest(product.out.rows);
  if (rows <= 16) return launch_tiles<T, 1, 2, 4>(product, gpu);
  if (rows <= 32) return launch_tiles<T, 2, 4, 4>(product, gpu);
  if (2 * blocks_of(product, 64, 64) <= gpu.limits().multiprocessors)
    return launch_tiles<T, 2, 8, 2>(product, gpu);
  launch_tiles<T, 4, 8, 1>(product, gpu);
}

struct LinearRowsCopy {
  AnyMatrix from, to;

  FD_SHARED int64_t num_copies() const { return to.rows; }
  FD_SHARED int64_t row_bytes() const { return to.cols * size_of(to.dtype); }
  FD_SHARED RowCopy copy(int64_t row) const { return {from[row], to[row]}; }
};

}  // namespace

bool suits_tensor_cores(DType rows, const AnyArray<3>& weights, const Gpu& gpu) {
  const int64_t inputs = weights.sizes[2];
  return rows == weights.dtype && uses_tensor_cores(rows, gpu) && has_whole_chunks(weights) &&
         inputs > 0 && inputs <= kMostInputs;
}

void multiply_on_tensor_cores(LinearProduct product, Gpu& gpu) {
  const AnyMatrix x = product.x;
  // Leaving such rows to the plain kernel would make their bits depend on where they lie.
  if (!has_whole_chunks(x)) {
    product.x = {gpu.scratch<char>(x.rows * x.cols * size_of(x.dtype)), x.dtype, x.rows, x.cols,
                 x.cols};
    copy_rows(LinearRowsCopy{x, product.x}, gpu);
  }
  x.dtype == DType::kFloat16 ? launch_linear<Float16>(product, gpu)
                             : launch_linear<BFloat16>(product, gpu);
}

}  // namespace fd
