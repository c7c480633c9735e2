// A block's products are summed as integers, exactly, and the blocks are then scaled and added one
// after another. So no choice of rows, threads or instructions changes a bit of the result.
//
// A *form* is one way to get those integer sums. Its `add_block` takes a panel's words for a block.
#include "cpu/product_instructions.h"
#include "ops/linear/panel_sums.h"
#include "ops/quantized/product.h"
#include "ops/quantized/rounded_rows.h"

namespace fd {
namespace {

// The rows that meet each panel. Their sums should stay in L1, and their blocks in L2.
constexpr int kMostRows = 64;
// A tile takes as long for one row as for sixteen.
constexpr int kFewestRowsForTiles = 6;

using PanelProducts = Ints[kPanelVectors];

struct Group {
  PanelSums scales, minus_zeros;

  FD_SHARED void read(const QuantizedWeight& weight, int64_t index) {
    with_float_type(weight.scales.dtype, [&]<class T>(T) __attribute__((always_inline)) {
      const T* const from = weight.scales.as<T>().data + index;
      prefetch(reinterpret_cast<uintptr_t>(from + 16 * kPanelWidth));
      FD_UNROLL
      for (int i = 0; i < kPanelVectors; ++i) scales[i] = load_floats(from + i * kLanes);
      for (int i = 0; weight.zeros.data && i < kPanelVectors; ++i)
        minus_zeros[i] = -load_floats(weight.zeros.as<T>().data + index + i * kLanes);
    });
  }
};

// `products` has the sums of each level times its integer of x. This is a pass of its own because
// a chain of dependent instructions from levels to sums would be too long to overlap with the next.
template <class Block>
FD_SHARED void add_scaled(const PanelProducts* products, const Group& given, const Block* x,
                          int rows, PanelSums* sums) {
  const Group group = given;
  for (int row = 0; row < rows; ++row) {
    const Floats x_sum = splat(x[row].sum), x_scale = splat(x[row].scale);
    FD_UNROLL
    for (int i = 0; i < kPanelVectors; ++i) {
      const Floats exact = multiply_add(group.minus_zeros[i], x_sum,
                                        __builtin_convertvector(products[row][i], Floats));
      sums[row][i] = multiply_add(exact, group.scales[i] * x_scale, sums[row][i]);
    }
  }
}

// For one vector of a panel's outputs, the levels of each four places. Each vector fetches its
// share of a later block, since a whole block's prefetches at once are a fifth slower.
template <int kBits>
FD_SHARED void load_levels(const uint32_t* words, int vector, Words (&quads)[kQuads]) {
  constexpr int kShare = kBits * sizeof(Words), kDistance = 2 << 10;
  FD_UNROLL
  for (int line = 0; line < kShare; line += kLineBytes)
    prefetch(reinterpret_cast<uintptr_t>(words) + kDistance + vector * kShare + line);
  FD_UNROLL
  for (int i = 0; i < kBits; ++i) {
    const Words word = load_lanes<Words>(words + i * kPanelWidth + vector * kLanes);
    if constexpr (kBits == 8) {
      quads[i] = word;
    } else {
      quads[2 * i] = word & 0x0f0f0f0f, quads[2 * i + 1] = word >> 4 & 0x0f0f0f0f;
    }
  }
}

// A block's levels stay in registers while every row passes.
template <int kBits, bool kHasVnni>
struct OnVectors {
  // Without VNNI the sums have 16 bits, which sixteen products fit if one factor has 4 bits.
  using Block = RoundedBlock<kBits == 8 && !kHasVnni ? 2 : 1>;

  FD_SHARED static Ints multiply(const Words (&levels)[kQuads], const Block& x) {
    Ints sums{};
    if constexpr (kHasVnni) {
      FD_UNROLL
      for (int i = 0; i < kQuads; ++i)
        sums = add_byte_products(sums, levels[i], x.quads[0][i] + Words{});
    } else {
      FD_UNROLL
      for (int plane = 0; plane < kBits / 4; ++plane) {
        Shorts pairs{};
        FD_UNROLL
        for (int i = 0; i < kQuads; ++i)
          pairs += multiply_byte_pairs(levels[i], x.quads[plane][i] + Words{});
        sums += add_short_pairs(pairs, plane + 1 < kBits / 4 ? 16 : 1);
      }
    }
    return sums;
  }

  FD_SHARED void add_block(const uint32_t* words, const Group& group, const Block* x, int rows,
                           PanelSums* sums) {
    PanelProducts products[kMostRows];
    FD_UNROLL
    for (int i = 0; i < kPanelVectors; ++i) {
      Words levels[kQuads];
      load_levels<kBits>(words, i, levels);
      for (int row = 0; row < rows; ++row) products[row][i] = multiply(levels, x[row]);
    }
    add_scaled(products, group, x, rows, sums);
  }
};

// Sixteen rows meet both halves of a panel at a time. The next product is under way while vectors
// scale the last.
template <int kBits>
class OnTiles {
 public:
  using Block = RoundedBlock<1>;

  FD_SHARED void add_block(const uint32_t* words, const Group& group, const Block* x, int rows,
                           PanelSums* sums) {
    Words levels[kQuads][kPanelVectors];
    for (int i = 0; i < kPanelVectors; ++i) {
      Words quads[kQuads];
      load_levels<kBits>(words, i, quads);
      FD_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) levels[quad][i] = quads[quad];
    }
    tiles_.load<kLeft>(levels[0], sizeof(PanelSums));
    tiles_.load<kRight>(levels[0] + kPanelVectors / 2, sizeof(PanelSums));
    start(x);
    for (int first = 0; first < rows; first += Tiles::kRows) {
      alignas(kLineBytes) PanelProducts products[Tiles::kRows];
      tiles_.store<kLeftSums>(products[0], sizeof(PanelSums));
      tiles_.store<kRightSums>(products[0] + kPanelVectors / 2, sizeof(PanelSums));
      if (first + Tiles::kRows < rows) start(x + first + Tiles::kRows);
      add_scaled(products, group, x + first, lesser(rows - first, Tiles::kRows), sums + first);
    }
  }

 private:
  enum { kLeftSums, kRightSums, kLeft, kRight, kX };

  FD_SHARED void start(const Block* x) {
    tiles_.load<kX>(x, sizeof(Block));
    tiles_.zero<kLeftSums>(), tiles_.zero<kRightSums>();
    tiles_.add_byte_products<kLeftSums, kX, kLeft>();
    tiles_.add_byte_products<kRightSums, kX, kRight>();
  }

  Tiles tiles_{{.bytes = {64, 64, 64, 64, kBlock}, .rows = {16, 16, kQuads, kQuads, 16}}};
};

template <int kBits, class Form>
FD_SHARED void multiply_panel(const QuantizedWeight& weight, int64_t panel, Form& form,
                              const typename Form::Block* x, int rows, PanelSums* sums) {
  constexpr int kWords = kBits * kPanelWidth;
  memset(sums, 0, rows * sizeof(PanelSums));
  Group group;
  for (Floats& zero : group.minus_zeros) zero = splat(-weight.middle());
  const uint32_t* words = weight.words_of(panel, 0);
  int64_t index = weight.group_of(panel, 0), left_in_group = 0;
  for (int64_t block = 0; block < weight.blocks; ++block, words += kWords, x += rows) {
    if (left_in_group-- == 0) {
      group.read(weight, index);
      index += kPanelWidth, left_in_group = weight.group_blocks - 1;
    }
    form.add_block(words, group, x, rows, sums);
  }
}

template <int kBits, class Form>
void multiply_rows(const QuantizedLinearParams& params, int64_t first, int rows) {
  constexpr int kPlanes = std::extent_v<decltype(Form::Block::quads)>;
  const auto* x = round_rows<kPlanes>(params.x, first, rows, Tiles::kRows, params.weight);
  // Two rows take about as long as reading the panel does.
  const int64_t cost = params.weight.blocks * kBits * sizeof(PanelSums) * ceil_div(rows, 2);
  parallel_for(params.weight.panels(), cost, [&](int64_t begin, int64_t end) {
    const QuantizedWeight weight = params.weight;
    Form form;
    for (int64_t panel = begin; panel < end; ++panel) {
      PanelSums sums[kMostRows];
      multiply_panel<kBits>(weight, panel, form, x, rows, sums);
      write_panel(sums, rows, params.out, first, panel);
    }
  });
}

template <int kBits>
void multiply(const QuantizedLinearParams& params) {
  const Products products = active_products();
  for_each_run_of_rows(params.x.rows, kMostRows, Tiles::kRows, [&](int64_t first, int rows) {
    if (products == Products::kPlain) {
      multiply_rows<kBits, OnVectors<kBits, false>>(params, first, rows);
    } else if (products != Products::kAmx || rows < kFewestRowsForTiles) {
      multiply_rows<kBits, OnVectors<kBits, true>>(params, first, rows);
    } else if constexpr (kBuildsTiles) {
      multiply_rows<kBits, OnTiles<kBits>>(params, first, rows);
    }
  });
}

}  // namespace

template <>
void run_simd<kIsa>(const QuantizedLinearParams& params) {
  if (params.weight.bits == 16) return run_simd<kIsa>(BFloat16LinearParams{params});
  params.weight.bits == 4 ? multiply<4>(params) : multiply<8>(params);
}

}  // namespace fd
