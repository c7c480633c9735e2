// The quantized product on the tensor cores.
//
// Each warp takes a slice of the blocks, and streams their levels and scales through its own part
// of shared memory, which keeps many bytes in flight and leaves the L1 cache to x. The tensor cores
// multiply a block's exact levels, and its sums are then scaled and added in float32. That order is
// the same for every size of tile, and so for any batch.
#include "cuda/quad.cuh"
#include "ops/linear/mma_tiles.cuh"
#include "ops/quantized/product.cuh"
#include "ops/quantized/widen.cuh"

namespace fd {
namespace {

static_assert(kStep == kBlock);

// Up to here, a product with a reciprocal of 31 bits divides a block's number exactly.
constexpr int64_t kMostBlocks = 1 << 15;
constexpr int kChunksAcross = kPanelWidth * sizeof(uint32_t) / sizeof(Fragment);

// One block of one panel. A lane takes four neighbouring outputs, and eight places of each.
template <int kBits>
struct Square {
  static constexpr int kLaneWords = kBits / 4;  // for each of its outputs

  Fragment words[kBits][kChunksAcross];
  Fragment scales[kChunksAcross], zeros[kChunksAcross];  // of which 16-bit ones fill half

  // The four lanes that read one column of chunks find them in different banks.
  __device__ __forceinline__ Fragment& chunk(int word, int column) {
    return words[word][column ^ word / kLaneWords * 2];
  }
};

// What a warp multiplies at once: a block of two panels, or two blocks of one.
constexpr int kSquares = 2;

template <int kBits>
using Stage = Square<kBits>[kSquares];

// Starts the copies of a warp's stages, one after another.
template <int kBits, int kPanels>
class StageCopier {
 public:
  __device__ __forceinline__ StageCopier(const QuantizedWeight& weight, int64_t first_panel,
                                         int64_t last_panel, int begin, int end)
      : block_(begin), end_(end) {
    const auto panel_of = [&](int square) {
      return lesser(first_panel + square % kPanels, last_panel);
    };
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      words_[i] =
          reinterpret_cast<const Fragment*>(weight.words_of(panel_of(i), begin)) + lane_idx();

    const unsigned blocks = weight.blocks;
    const unsigned group_blocks = lesser(weight.group_blocks, weight.blocks);
    const AnyVector& numbers = copies_zeros() ? weight.zeros : weight.scales;
    const int64_t first_group = panel_of(own_square()) * ceil_div(blocks, group_blocks);
    reciprocal_ = ceil_div(1u << 31, group_blocks);
    group_chunks_ = kPanelWidth * size_of(weight.scales.dtype) / sizeof(Fragment);
    has_numbers_ = numbers.data && static_cast<unsigned>(column()) < group_chunks_;
    numbers_ = reinterpret_cast<const Fragment*>(weight.scales.data);
    if (has_numbers_) numbers_ = reinterpret_cast<const Fragment*>(numbers.data) + column();
    numbers_ += first_group * group_chunks_;
  }

  // Past the slice's end it writes zeros.
  __device__ __forceinline__ void copy_next(Stage<kBits>& stage) {
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
#pragma unroll
      for (int word = 0; word < kBits; word += 4) {
        copy_async(&stage[i].chunk(word + lane_idx() / kChunksAcross, column()),
                   words_[i % kPanels] + word * kChunksAcross, block_ + i / kPanels < end_);
      }
      words_[i % kPanels] += kBits * kChunksAcross;
    }
    const int block = block_ + own_square() / kPanels;
    const unsigned group = uint64_t{reciprocal_} * static_cast<unsigned>(2 * block) >> 32;
    Square<kBits>& square = stage[own_square()];
    copy_async((copies_zeros() ? square.zeros : square.scales) + column(),
               numbers_ + group * group_chunks_, has_numbers_ && block < end_);
    commit_copies();
    block_ += kSquares / kPanels;
  }

 private:
  // A quarter of the warp copies the scales or the zeros of one square.
  __device__ __forceinline__ static int column() { return lane_idx() % kChunksAcross; }
  __device__ __forceinline__ static bool copies_zeros() { return lane_idx() / kChunksAcross % 2; }
  __device__ __forceinline__ static int own_square() { return lane_idx() / kChunksAcross / 2; }

  const Fragment *words_[kPanels], *numbers_;
  int block_, end_;
  unsigned group_chunks_, reciprocal_;
  bool has_numbers_;
};

struct Numbers {
  float of_output[kQuad];
};

// The lane's part of a square's scales or zeros.
__device__ __forceinline__ Numbers read_numbers(const Fragment* all, DType dtype) {
  const auto read = [&]<class Number>(Number) {
    const Quad<Number> quad = reinterpret_cast<const Quad<Number>*>(all)[lane_idx() / 4];
    return Numbers{quad[0], quad[1], quad[2], quad[3]};
  };
  if (dtype == DType::kBFloat16) return read(BFloat16{});
  return dtype == DType::kFloat16 ? read(Float16{}) : read(float{});
}

// A lane's tile `i` of a panel has its outputs 2 * i and 2 * i + 1.
__device__ __forceinline__ void add_scaled(Sums& sums, const Sums& part, const Numbers& scales,
                                           int tile) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sums.values[i] = fmaf(part.values[i], scales.of_output[2 * tile + i / 2], sums.values[i]);
}

// Adds to the sums of the panel's two tiles of outputs.
template <class T, int kBits, int kRowTiles>
__device__ __forceinline__ void multiply_square(Square<kBits>& square, const Numbers& scales,
                                                const QuantizedWeight& weight,
                                                const Fragment (&x)[kRowTiles],
                                                Sums (*sums)[kRowTiles]) {
  const int word = lane_idx() % 4 * square.kLaneWords;
  const Fragment first = square.chunk(word, lane_idx() / 4);
  const Fragment second = square.chunk(word + square.kLaneWords - 1, lane_idx() / 4);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Fragment top = widen<T, kBits>(first.words[2 * i], second.words[2 * i]);
    const Fragment bottom = widen<T, kBits>(first.words[2 * i + 1], second.words[2 * i + 1]);
#pragma unroll
    for (int j = 0; j < kRowTiles; ++j)
      add_scaled(sums[i][j], multiply_chunks<T>(top, bottom, x[j], {}), scales, i);
  }
  if (weight.zeros.data == nullptr) return;

  // A zero need not fit in 16 bits, so its distance from the middle multiplies the inputs' sum.
  constexpr Fragment kAllOnes{kOnes<T>, kOnes<T>, kOnes<T>, kOnes<T>};
  Numbers offsets = read_numbers(square.zeros, weight.scales.dtype);
#pragma unroll
  for (int i = 0; i < kQuad; ++i)
    offsets.of_output[i] = ((1 << (kBits - 1)) - offsets.of_output[i]) * scales.of_output[i];
#pragma unroll
  for (int j = 0; j < kRowTiles; ++j) {
    const Sums inputs = multiply_chunks<T>(kAllOnes, kAllOnes, x[j], {});
#pragma unroll
    for (int i = 0; i < 2; ++i) add_scaled(sums[i][j], inputs, offsets, i);
  }
}

template <class T, int kBits, int kPanels, int kRowTiles>
__global__ void __launch_bounds__(kMmaThreads, kRowTiles == 2 ? 2 : 1)
    quantized_mma_kernel(FD_PARAMS QuantizedProduct params) {
  constexpr int kStages = 16 / kBits, kStageBlocks = kSquares / kPanels;
  union Memory {
    Stage<kBits> stages[kMmaWarps][kStages];
    SumsOfWarps<2 * kPanels * kRowTiles> sums;
  };
  Memory& memory = shared<Memory>();
  wait_for_kernel_before();
  const RowTile tile(params.routing, params.out.rows, kRowTiles * kTileRows);
  if (tile.rows == 0) return;

  // A stack is like one weight with the panels of all its matrices.
  const QuantizedWeight& weight = params.weight;
  const int64_t panels = weight.panels(), panels_before = tile.matrix * panels;
  const int blocks = weight.blocks, slice = ceil_div(blocks, kMmaWarps);
  const int begin = warp_idx() * slice, end = lesser(begin + slice, blocks);
  StageCopier<kBits, kPanels> copier(weight, panels_before + tile.column * kPanels,
                                     panels_before + panels - 1, begin, end);
  auto& stages = memory.stages[warp_idx()];
#pragma unroll
  for (Stage<kBits>& stage : stages) copier.copy_next(stage);

  struct Inputs {
    Fragment chunks[kStageBlocks][kRowTiles];
  };
  Chunks<T, kRowTiles> rows(params.x, tile);
  rows.advance(begin * kBlock);
  int cols_left = lesser<int>(end * kBlock, params.x.cols) - begin * kBlock - lane_col();
  const auto load_next = [&] {
    Inputs x{};
#pragma unroll
    for (int i = 0; i < kStageBlocks; ++i) {
#pragma unroll
      for (int j = 0; j < kRowTiles; ++j) {
        if (i * kBlock < cols_left) x.chunks[i][j] = rows.at(j, i * kBlock);
      }
    }
    rows.advance(kStageBlocks * kBlock);
    cols_left -= kStageBlocks * kBlock;
    return x;
  };

  Sums sums[2 * kPanels][kRowTiles] = {};
  Inputs next = load_next();
  unsigned turn = 0;
#pragma unroll 1
  for (int block = begin; block < end; block += kStageBlocks) {
    const Inputs x = next;
    next = load_next();
    Stage<kBits>& stage = stages[turn++ % kStages];
    wait_for_copies<kStages - 1>();
    __syncwarp();
    const Numbers scales[] = {read_numbers(stage[0].scales, weight.scales.dtype),
                              read_numbers(stage[1].scales, weight.scales.dtype)};
#pragma unroll
    for (int i = 0; i < kSquares; ++i)
      multiply_square<T>(stage[i], scales[i], weight, x.chunks[i / kPanels],
                         sums + i % kPanels * 2);
    __syncwarp();
    copier.copy_next(stage);
  }
  wait_for_copies<0>();
  write_sums(sums, memory.sums, params.out, tile, [&](int i, int half) {
    const int64_t panel = tile.column * kPanels + i / 2;
    return panel * kPanelWidth + lane_idx() / 4 * kQuad + i % 2 * 2 + half;
  });
}

// Each block reads its rows of x, which at 16 rows are twice the bytes of a 4-bit panel. So tiles
// are as large as they can be while the blocks still fill most of the card.
template <class T, int kBits>
void launch_tiles(const QuantizedProduct& product, Gpu& gpu) {
  const auto shape = [&](int panels, int row_tiles) {
    const int64_t tiles = product.routing.tiles(product.out.rows, row_tiles * kTileRows);
    return LaunchShape{tiles * ceil_div(product.weight.panels(), panels), kMmaThreads};
  };
  const int enough = ceil_div(3 * gpu.limits().multiprocessors, 4);
  if (product.routing.tallest(product.out.rows) > 2 * kTileRows && shape(2, 4).blocks >= enough)
    return launch_early(quantized_mma_kernel<T, kBits, 2, 4>, shape(2, 4), gpu, product);
  if (shape(2, 2).blocks >= enough)
    return launch_early(quantized_mma_kernel<T, kBits, 2, 2>, shape(2, 2), gpu, product);
  launch_early(quantized_mma_kernel<T, kBits, 1, 2>, shape(1, 2), gpu, product);
}

template <class T>
void launch_product(const QuantizedProduct& product, Gpu& gpu) {
  product.weight.bits == 4 ? launch_tiles<T, 4>(product, gpu) : launch_tiles<T, 8>(product, gpu);
}

}  // namespace

bool suits_tensor_cores(DType rows, const QuantizedWeight& weight, const Gpu& gpu) {
  const auto is_aligned = [](const void* data) {
    return reinterpret_cast<uintptr_t>(data) % sizeof(Fragment) == 0;
  };
  return uses_tensor_cores(rows, gpu) && weight.blocks <= kMostBlocks && is_aligned(weight.words) &&
         is_aligned(weight.scales.data) && is_aligned(weight.zeros.data);
}

void multiply_on_tensor_cores(const QuantizedProduct& product, Gpu& gpu) {
  product.x.dtype == DType::kFloat16 ? launch_product<Float16>(product, gpu)
                                     : launch_product<BFloat16>(product, gpu);
}

}  // namespace fd
