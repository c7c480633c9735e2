// The choice of a kernel for the quantized product, and the plain one, which takes float32 rows.
#include "cuda/for_each.cuh"
#include "cuda/fragments.cuh"
#include "cuda/quad.cuh"
#include "ops/quantized/product.cuh"
#include "ops/quantized/widen.cuh"

namespace fd {
namespace {

constexpr int kWarps = 16, kThreads = kWarps * kWarpSize, kRows = 8;

// A block takes a panel for a few rows, and a lane one output. The warps take the blocks of inputs
// in turn, and then add their sums in order.
template <int kBits>
__global__ void __launch_bounds__(kThreads, 1) quantized_kernel(FD_PARAMS QuantizedProduct params) {
  const RowTile tile(params.routing, params.out.rows, kRows);
  if (tile.rows == 0) return;
  const QuantizedWeight& weight = params.weight;
  const int64_t panel = tile.matrix * weight.panels() + tile.column;
  const int64_t first_group = weight.group_of(panel, 0) + lane_idx();
  auto& rows = shared<const float* [kRows]>();
  if (const int row = threadIdx.x; row < tile.rows)
    rows[row] = params.x.as<float>()[tile.x_row(row)].data;
  __syncthreads();

  float sums[kRows] = {};
#pragma unroll 1
  for (int64_t block = warp_idx(); block < weight.blocks; block += kWarps) {
    uint32_t words[kBits];
#pragma unroll
    for (int i = 0; i < kBits; ++i)
      words[i] = load(weight.words_of(panel, block) + i * kPanelWidth + lane_idx());
    const int64_t group = first_group + block / weight.group_blocks * kPanelWidth;
    const float scale = weight.scales.real(group);
    const float zero = weight.zeros.data ? weight.zeros.real(group) : weight.middle();
    float levels[kBlock];
#pragma unroll
    for (int place = 0; place < kBlock; ++place) {
      const uint32_t word = words[QuantizedWeight::word_of(kBits, place)];
      const uint32_t level = word >> QuantizedWeight::shift_of(kBits, place) & ((1 << kBits) - 1);
      levels[place] = small_to_float(level) - zero;
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= tile.rows) break;
      const auto* const quads = reinterpret_cast<const Quad<float>*>(rows[row] + block * kBlock);
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kBlock / kQuad; ++i) {
        const Quad<float> x = load(quads + i);
#pragma unroll
        for (int j = 0; j < kQuad; ++j) sum = fmaf(x[j], levels[i * kQuad + j], sum);
      }
      sums[row] = fmaf(sum, scale, sums[row]);
    }
  }

  auto& of_warp = shared<float[kWarps][kRows][kWarpSize]>();
#pragma unroll
  for (int row = 0; row < kRows; ++row) of_warp[warp_idx()][row][lane_idx()] = sums[row];
  __syncthreads();
  const int64_t output = int64_t{tile.column} * kPanelWidth + lane_idx();
  if (warp_idx() >= tile.rows || output >= params.out.cols) return;
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) total += of_warp[warp][warp_idx()][lane_idx()];
  params.out[tile.out_row(warp_idx())].set_real(output, total);
}

// Copies the rows with each input at its place, and zeros where there is none.
struct Placing : QuantizedProduct {
  AnyMatrix placed;

  FD_SHARED int64_t num_items() const { return placed.rows * placed.cols; }

  FD_SHARED void process(int64_t item) const {
    int64_t row = item / placed.cols, source = row, place = item - row * placed.cols, before = 0;
    if (routing.spans) {
      const int matrix = load(&routing.members[row / routing.member_rows].matrix);
      if (matrix < 0) return;
      row = routing.row_at(row), source = row / routing.sharing;
      if (weight.order.data) before = matrix * placed.cols;
    }
    const int64_t input = weight.input_at(before + place);
    placed[row].set_real(place, input < 0 ? 0 : x[source].real(input));
  }
};

void place_rows(QuantizedProduct& product, DType dtype, Gpu& gpu) {
  const int64_t rows = product.out.rows, places = product.weight.blocks * kBlock;
  const AnyMatrix placed{gpu.scratch<char>(rows * places * size_of(dtype)), dtype, rows, places,
                         places};
  for_each_item(Placing{product, placed}, gpu);
  product.x = placed, product.routing.sharing = 1;
}

}  // namespace

// The rows' layout never chooses the kernel, since their bits would then depend on where they lie.
void multiply(QuantizedProduct product, Gpu& gpu) {
  const QuantizedWeight& weight = product.weight;
  const AnyMatrix x = product.x;
  if (suits_tensor_cores(x.dtype, weight, gpu)) {
    if (weight.order.data || !has_whole_chunks(x)) place_rows(product, x.dtype, gpu);
    return multiply_on_tensor_cores(product, gpu);
  }
  if (x.dtype != DType::kFloat32 || weight.order.data || x.cols % kBlock || !has_whole_quads(x))
    place_rows(product, DType::kFloat32, gpu);
  const int64_t blocks = product.routing.tiles(product.out.rows, kRows) * weight.panels();
  launch(weight.bits == 4 ? quantized_kernel<4> : quantized_kernel<8>, {blocks, kThreads}, gpu,
         product);
}

void run_cuda(const QuantizedLinearParams& params, Gpu& gpu) { multiply({params}, gpu); }

}  // namespace fd
