#include <algorithm>

#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/mamba/conv.h"

namespace fd {
namespace {

// Four taps and four inputs of a strip take half of a 32 KB L1 cache.
constexpr int kStripChannels = 512, kTileRows = 64;

using Line = Floats[vectors_for(kStripChannels)];

// Convolves some neighbouring channels. Weights and states keep a channel's taps together, so they
// are transposed into a line for each tap.
class Strip {
 public:
  Strip(const ConvParams& params, int64_t first)
      : params_(params),
        first_(first),
        width_(lesser<int64_t>(kStripChannels, params.x.cols - first)),
        taps_(params.taps()),
        lines_(std::make_unique_for_overwrite<Line[]>(2 * taps_ + 1)) {
    for (int tap = 0; tap < taps_; ++tap) {
      read_column(params.weight, tap, weights()[tap]);
      window_[tap] = lines_[taps_ + tap];
    }
    params.bias.data ? read_row(part(params.bias), bias()) : clear(bias());
  }

  void convolve(const Pieces::Piece& piece) {
    const Span& span = piece.span;
    if (!span.is_live()) {
      for (int64_t row = piece.begin; row < piece.end; ++row) zero_row(part(params_.out[row]));
      return;
    }
    const AnyMatrix state = params_.state[span.slot];
    const int history = taps_ - 1;
    for (int i = 0; i < history; ++i) {
      if (!piece.is_head()) {
        push(piece.begin - history + i);
      } else if (span.past > 0) {
        read_column(state, i, advance());
      } else {
        clear(advance());
      }
    }
    for (int64_t row = piece.begin; row < piece.end; ++row) {
      push(row);
      write_result(part(params_.out[row]));
    }
    if (!piece.is_head()) return;
    for (int64_t row = greater(piece.end, span.end - history); row < span.end; ++row) push(row);
    for (int i = 0; i < history; ++i) write_column(state, i, window_[i + 1]);
  }

 private:
  Line* weights() const { return lines_.get(); }
  Floats* bias() const { return lines_[2 * taps_]; }
  AnyVector part(const AnyVector& row) const { return row.slice(first_, width_); }
  void clear(Floats* line) const { std::fill_n(line, vectors_for(width_), Floats{}); }

  // Drops the window's oldest input, and returns the line for the newest.
  Floats* advance() {
    std::rotate(window_, window_ + 1, window_ + taps_);
    return window_[taps_ - 1];
  }

  void push(int64_t row) { read_row(part(params_.x[row]), advance()); }

  void write_result(const AnyVector out) const {
    const Line* const weight = weights();
    const Floats* const start = bias();
    const int taps = taps_;
    const bool silu = params_.silu;
    for (int64_t i = 0; i < vectors_for(out.size); ++i) {
      Floats sum = start[i];
      for (int tap = 0; tap < taps; ++tap) sum = multiply_add(weight[tap][i], window_[tap][i], sum);
      store_floats(out, i * kLanes, silu ? silu_lanes(sum) : sum);
    }
  }

  void read_column(const AnyMatrix& matrix, int col, Floats* line) const {
    line[vectors_for(width_) - 1] = Floats{};
    with_float_type(matrix.dtype, [&]<class T>(T) {
      const Vector<T> column = column_of<T>(matrix, col);
      float* to = reinterpret_cast<float*>(line);
#pragma GCC unroll 4
      for (int64_t i = 0; i < column.size; ++i) to[i] = to_float(column[i]);
    });
  }

  void write_column(const AnyMatrix& matrix, int col, const Floats* line) const {
    with_float_type(matrix.dtype, [&]<class T>(T) {
      const Vector<T> column = column_of<T>(matrix, col);
      // Rounding a vector at a time is much faster than rounding each element as it is scattered.
      T rounded[kStripChannels];
      for (int64_t at = 0; at < column.size; at += kLanes) store_floats(rounded + at, *line++);
#pragma GCC unroll 4
      for (int64_t i = 0; i < column.size; ++i) column.set(i, rounded[i]);
    });
  }

  template <class T>
  Vector<T> column_of(const AnyMatrix& matrix, int col) const {
    return {matrix.as<T>()[first_].data + col * matrix.col_stride, width_, matrix.row_stride};
  }

  const ConvParams& params_;
  const int64_t first_, width_;
  const int taps_;
  const std::unique_ptr<Line[]> lines_;    // the weights, the inputs and the bias
  Floats* window_[ConvParams::kMostTaps];  // the latest inputs, oldest first
};

}  // namespace

template <>
void run_simd<kIsa>(const ConvParams& params) {
  const Pieces pieces = params.pieces<kTileRows>();
  const int64_t count = pieces.size(), strips = ceil_div(params.x.cols, kStripChannels);
  const int64_t lines_per_piece = 2 * params.x.rows / count + 2 * params.taps();
  parallel_for(strips * count, lines_per_piece * sizeof(Line), [&](int64_t item, int64_t end) {
    while (item < end) {
      Strip strip(params, item / count * kStripChannels);
      do {
        if (const auto piece = pieces[item % count]; !piece.is_empty()) strip.convolve(piece);
      } while (++item < end && item % count != 0);
    }
  });
}

}  // namespace fd
