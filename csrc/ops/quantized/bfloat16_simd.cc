// A processor uses one instruction for any number of rows, and each sum takes its inputs in order.
// So a row's bits do not depend on the others, though tiles and vectors round differently.
#include <optional>
#include <vector>

#include "cpu/product_instructions.h"
#include "cpu/threads.h"
#include "cpu/tile.h"
#include "ops/linear/panel_sums.h"
#include "ops/quantized/product.h"

namespace fd {
namespace {

constexpr int kPairs = kBlock / 2;
// The rows that meet each panel. They should stay in L2.
constexpr int kMostRows = 128, kRowsOfTwoTiles = 2 * Tiles::kRows;
constexpr int kDistance = 4 << 10;

struct alignas(kLineBytes) Block {
  uint32_t pairs[kPairs];
};

// A panel, and rows of x that are laid out by block and then by row.
struct Operands {
  const uint32_t* words;
  const Block* x;
  int64_t blocks;
  int rows;
};

// The tiles read past the last row. The memory is the thread's own, and lasts until its next call.
const Block* round_rows(const AnyMatrix& x, int64_t first, int rows, int64_t blocks) {
  thread_local std::vector<Block> memory;
  memory.resize(greater<size_t>(memory.size(), blocks * rows + Tiles::kRows));
  for (int row = 0; row < rows; ++row) {
    const AnyVector from = x[first + row];
    for (int64_t at = 0; at < blocks * kBlock; at += kLanes) {
      auto* const block = reinterpret_cast<BFloat16*>(&memory[at / kBlock * rows + row]);
      store_floats(block + at % kBlock, load_floats(from, at));
    }
  }
  return memory.data();
}

template <int kRows>
[[gnu::noinline]] void multiply_on_vectors(const Operands& given, int first, PanelSums* sums) {
  Floats tile[kRows][kPanelVectors] = {};
  const uint32_t* words = given.words;
  for (int64_t block = 0; block < given.blocks; ++block) {
    const Block* const x = given.x + block * given.rows + first;
#pragma GCC unroll 1
    for (int pair = 0; pair < kPairs; ++pair, words += kPanelWidth) {
      prefetch(reinterpret_cast<uintptr_t>(words) + kDistance);
      prefetch(reinterpret_cast<uintptr_t>(words) + kDistance + kLineBytes);
      for_each_place<kRows, kPanelVectors>([&](int row, int i) {
        tile[row][i] = add_bfloat16_products(tile[row][i], load_lanes<Words>(words + i * kLanes),
                                             load_lanes<uint32_t>(x[row].pairs + pair) + Words{});
      });
    }
  }
  memcpy(sums + first, tile, sizeof(tile));
}

// Up to 32 rows meet both halves of the panel.
void multiply_on_tiles(Tiles& tiles, const Operands& given, int first, PanelSums* sums) {
  enum { kUpperLeft, kUpperRight, kLowerLeft, kLowerRight, kLeft, kRight, kUpper, kLower };
  constexpr int kStride = sizeof(PanelSums), kHalf = kPanelVectors / 2;
  const bool has_lower = first + Tiles::kRows < given.rows;
  tiles.zero<kUpperLeft>(), tiles.zero<kUpperRight>();
  tiles.zero<kLowerLeft>(), tiles.zero<kLowerRight>();
  for (int64_t block = 0; block < given.blocks; ++block) {
    const uint32_t* const words = given.words + block * kPairs * kPanelWidth;
    const Block* const x = given.x + block * given.rows + first;
    for (int line = 0; first == 0 && line < kPairs * kStride; line += kLineBytes)
      prefetch(reinterpret_cast<uintptr_t>(words) + kDistance + line);
    tiles.load<kUpper>(x, sizeof(Block));
    tiles.load<kLeft>(words, kStride);
    tiles.add_bfloat16_products<kUpperLeft, kUpper, kLeft>();
    tiles.load<kRight>(words + Tiles::kColumns, kStride);
    tiles.add_bfloat16_products<kUpperRight, kUpper, kRight>();
    if (!has_lower) continue;
    tiles.load<kLower>(x + Tiles::kRows, sizeof(Block));
    tiles.add_bfloat16_products<kLowerLeft, kLower, kLeft>();
    tiles.add_bfloat16_products<kLowerRight, kLower, kRight>();
  }
  tiles.store<kUpperLeft>(sums[first], kStride);
  tiles.store<kUpperRight>(sums[first] + kHalf, kStride);
  if (!has_lower) return;
  tiles.store<kLowerLeft>(sums[first + Tiles::kRows], kStride);
  tiles.store<kLowerRight>(sums[first + Tiles::kRows] + kHalf, kStride);
}

}  // namespace

template <>
void run_simd<kIsa>(const BFloat16LinearParams& params) {
  const QuantizedWeight& weight = params.weight;
  const bool has_tiles = active_products() == Products::kAmx;
  for_each_run_of_rows(params.x.rows, kMostRows, kRowsOfTwoTiles, [&](int64_t top, int rows) {
    const Block* const x = round_rows(params.x, top, rows, weight.blocks);
    const int64_t cost = weight.blocks * kPairs * sizeof(PanelSums) * ceil_div(rows, 16);
    parallel_for(weight.panels(), cost, [&](int64_t begin, int64_t end) {
      std::optional<Tiles> tiles;
      if (has_tiles) tiles.emplace(Tiles::kLargest);
      for (int64_t panel = begin; panel < end; ++panel) {
        const Operands operands{weight.words_of(panel, 0), x, weight.blocks, rows};
        alignas(kLineBytes) PanelSums sums[kMostRows];
        if (tiles) {
          for (int first = 0; first < rows; first += kRowsOfTwoTiles)
            multiply_on_tiles(*tiles, operands, first, sums);
        } else {
          RowTiles(rows).for_each(
              [&]<int kRows>(int first) { multiply_on_vectors<kRows>(operands, first, sums); });
        }
        write_panel(sums, rows, params.out, top, panel);
      }
    });
  });
}

}  // namespace fd
