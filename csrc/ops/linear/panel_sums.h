// The CPU's products make their result a panel at a time.
#pragma once

#include "cpu/simd_math.h"
#include "ops/linear/linear.h"

namespace fd {
namespace {

inline constexpr int kPanelVectors = kPanelWidth / kLanes, kLineBytes = 64;

using PanelSums = Floats[kPanelVectors];

FD_SHARED void write_panel(const PanelSums* sums, int rows, const AnyMatrix& out, int64_t first_row,
                           int64_t panel) {
  const int64_t column = panel * kPanelWidth;
  const int64_t width = lesser<int64_t>(kPanelWidth, out.cols - column);
  for (int row = 0; row < rows; ++row)
    write_row(out[first_row + row].slice(column, width), sums[row]);
}

// Cuts `rows` into the fewest runs of about one height, which is at most `most` rounded up to a
// multiple of `unit`. Calls `body(first, count)` for each.
template <class Body>
FD_SHARED void for_each_run_of_rows(int64_t rows, int64_t most, int unit, Body body) {
  const int64_t height = ceil_div(ceil_div(rows, ceil_div(rows, most)), unit) * unit;
  for (int64_t first = 0; first < rows; first += height)
    body(first, int(lesser(height, rows - first)));
}

}  // namespace
}  // namespace fd
