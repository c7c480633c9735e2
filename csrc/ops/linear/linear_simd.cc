// Every output is summed in one order: the inputs in runs of 256, one after another, and then the
// runs one after another. No choice of rows, tiles, threads or storage changes a bit of it.
#include <algorithm>
#include <vector>

#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "cpu/tile.h"
#include "ops/linear/columns.h"
#include "ops/linear/panel_sums.h"

namespace fd {
namespace {

// A run of a 16-bit panel takes half of the L1 cache. Short sums also round less than a long one.
constexpr int kRun = 256;
// A line more than a run, so that a tile's rows fall in different sets of the cache.
constexpr int kRowStride = kRun + 16;
// The rows that meet each panel while it is in the cache. They should stay in L2.
constexpr int kMostRows = 192, kFewestRows = 48, kRowsBytes = 384 << 10;

// A word of bfloat16 holds two columns, and a shift and a mask part them. So each pair of vectors
// has even and odd columns, until `finish` zips them.
template <class T, int kVectors>
FD_SHARED void load_weights(const T* from, Floats (&vectors)[kVectors]) {
  FD_UNROLL
  for (int i = 0; i < kVectors; i += 2, from += 2 * kLanes) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const Words pairs = load_lanes<Words>(from);
      vectors[i] = Floats(pairs << 16), vectors[i + 1] = Floats(pairs & 0xffff0000);
    } else {
      vectors[i] = load_floats(from), vectors[i + 1] = load_floats(from + kLanes);
    }
  }
}

// The weights that come next are fetched at an even pace through the work on these.
struct Ahead {
  uintptr_t address, pace;
};

template <class T, int kRows>
[[gnu::noinline]] void add_run(const float* x, const T* weights, int64_t count, PanelSums* sums,
                               Ahead& given) {
  constexpr int kVectors = tile_vectors(kRows, kPanelVectors);
  Ahead ahead = given;
#pragma GCC unroll 1
  for (int first = 0; first < kPanelVectors; first += kVectors) {
    Floats tile[kRows][kVectors] = {};
    accumulate<kRowStride>(tile, x, 0, count, [&](int64_t k, auto& vectors) {
      prefetch(ahead.address += ahead.pace);
      if constexpr (sizeof(T) * kVectors * kLanes > kLineBytes)
        prefetch(ahead.address + kLineBytes);
      load_weights(weights + k * kPanelWidth + first * kLanes, vectors);
    });
    for_each_place<kRows, kVectors>([&](int row, int i) { sums[row][first + i] += tile[row][i]; });
  }
  given = ahead;
}

// Some rows of x, laid out run by run, and their product with any panel.
class Rows {
 public:
  Rows(const LinearParams& params, int64_t first, int count)
      : params_(params), first_(first), count_(count), tiles_(count) {
    const int64_t depth = params.x.cols;
    // Kept between calls, which come hundreds to a step.
    thread_local std::vector<float> memory;
    memory.resize(greater<size_t>(memory.size(), ceil_div(depth, kRun) * count * kRowStride));
    float* to = x_ = memory.data();
    for (int64_t k = 0; k < depth; k += kRun) {
      for (int row = 0; row < count; ++row, to += kRowStride) {
        const AnyVector run = params.x[first + row].slice(k, lesser<int64_t>(kRun, depth - k));
        for (int at = 0; at < run.size; at += kLanes) store_lanes(to + at, load_floats(run, at));
      }
    }
    tiles_.for_each(
        [&]<int kRows>(int) { passes_ += kPanelVectors / tile_vectors(kRows, kPanelVectors); });
  }

  template <class T>
  void multiply(int64_t panel) const {
    PanelSums sums[kMostRows];
    memset(sums, 0, count_ * sizeof(PanelSums));
    const float* x = x_;
    for (int64_t k = 0; k < params_.x.cols; k += kRun, x += count_ * kRowStride) {
      const int64_t count = lesser<int64_t>(kRun, params_.x.cols - k);
      PanelSums staged[kRun];
      const T* weights = params_.panels.data ? params_.panels[panel].as<T>()[k].data
                                             : static_cast<T*>(stage(panel, k, count, staged));
      Ahead ahead{reinterpret_cast<uintptr_t>(weights) + distance(),
                  params_.panels.data ? uintptr_t(ceil_div(kPanelWidth * sizeof(T), passes_)) : 0};
      tiles_.for_each([&]<int kRows>(int row) {
        add_run<T, kRows>(x + row * kRowStride, weights, count, sums + row, ahead);
      });
    }
    finish<T>(panel, sums);
  }

 private:
  // Several passes over a run fetch the next run. One or two rows only wait on memory, and for them
  // a short lead is a tenth faster.
  int distance() const { return passes_ == 1 && count_ <= 2 ? 1536 : kRun * kLineBytes; }

  int64_t width_of(int64_t panel) const {
    return lesser<int64_t>(kPanelWidth, params_.out.cols - panel * kPanelWidth);
  }

  // Makes a run of a float32 panel out of a plain matrix.
  void* stage(int64_t panel, int64_t first, int64_t count, PanelSums* to) const {
    const AnyMatrix& matrix = params_.matrix;
    const int64_t column = panel * kPanelWidth, width = width_of(panel);
    if (matrix.row_stride != 1 || matrix.col_stride == 1) {
      for (int64_t k = 0; k < count; ++k) {
        const AnyVector row = matrix[first + k].slice(column, width);
        prefetch(reinterpret_cast<uintptr_t>(row.data) + 2 * kLineBytes);
        prefetch(reinterpret_cast<uintptr_t>(row.data) + 3 * kLineBytes);
        for (int i = 0; i < kPanelVectors; ++i) to[k][i] = load_floats(row, i * kLanes);
      }
      return to;
    }
    for (int i = 0; i < kPanelVectors; ++i)
      load_columns(transposed(matrix), column + i * kLanes, first, count, to[0] + i, kPanelVectors);
    return to;
  }

  template <class T>
  void finish(int64_t panel, PanelSums* sums) const {
    const int64_t column = panel * kPanelWidth, width = width_of(panel);
    for (int row = 0; row < count_; ++row) {
      const AnyVector out = params_.out[first_ + row].slice(column, width);
      FD_UNROLL
      for (int i = 0; i < kPanelVectors; ++i) {
        Floats sum = sums[row][i];
        if constexpr (std::is_same_v<T, BFloat16>) {
          const Ints zip = (lane_index() + i % 2 * kLanes) / 2 + lane_index() % 2 * kLanes;
          sum = __builtin_shuffle(sums[row][i & ~1], sums[row][i | 1], zip);
        }
        store_floats(out, i * kLanes, sum);
      }
    }
  }

  const LinearParams& params_;
  const int64_t first_;
  const int count_;
  const RowTiles tiles_;
  int passes_ = 0;  // over each run of a panel
  float* x_;
};

}  // namespace

template <>
void run_simd<kIsa>(const LinearParams& params) {
  const int64_t rows = params.x.rows, depth = greater<int64_t>(params.x.cols, 1);
  const int64_t most =
      std::clamp<int64_t>(kRowsBytes / sizeof(float) / depth, kFewestRows, kMostRows);
  for_each_run_of_rows(rows, most, kMostTileRows, [&](int64_t first, int count) {
    const Rows some(params, first, count);
    // Four rows take about as long as reading the panel does.
    const int64_t cost = depth * kLineBytes * ceil_div(count, 4);
    parallel_for(ceil_div(params.out.cols, kPanelWidth), cost, [&](int64_t begin, int64_t end) {
      with_float_type(params.panels.data ? params.panels.dtype : DType::kFloat32, [&]<class T>(T) {
        for (int64_t panel = begin; panel < end; ++panel) some.multiply<T>(panel);
      });
    });
  });
}

}  // namespace fd
