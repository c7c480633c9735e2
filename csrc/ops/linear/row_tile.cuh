// Which rows a block of a product takes. They are neighbours, unless each row has its own matrix of
// a stack, as with experts. Then a list of *members* has the rows in the order of their matrices,
// and a *span* is a few neighbours in that list that share one.
#pragma once

#include "core/views.h"

namespace fd {

struct alignas(8) Member {
  int number;
  int matrix;  // or -1, and then it is in no span
};

struct alignas(16) Span {
  int first, members, matrix;  // it may have no members
};

// With no spans, every row takes the first matrix.
struct Routing {
  const Member* members = nullptr;
  const Span* spans = nullptr;
  int num_spans = 0, longest_span = 0;
  int member_rows = 1;  // of the output, from its number times this on
  int sharing = 1;      // so many neighbouring rows of the output have one row of x

  // The most rows that could make one tile.
  FD_SHARED int64_t tallest(int64_t rows) const {
    return spans ? longest_span * member_rows : rows;
  }

  FD_SHARED int64_t tiles(int64_t rows, int tile_rows) const {
    return ceil_div(tallest(rows), tile_rows) * (spans ? num_spans : 1);
  }

  // The rows of the output, in the order of the list.
  FD_SHARED int row_at(unsigned index) const {
    return load(&members[index / member_rows].number) * member_rows + index % member_rows;
  }
};

// Neighbouring blocks take the same outputs, and so find their weights in the cache.
class RowTile {
 public:
  __device__ __forceinline__ RowTile(const Routing& routing, int64_t all_rows, int most_rows)
      : routing_(routing) {
    const unsigned tiles = routing.tiles(all_rows, most_rows), tile = blockIdx.x % tiles;
    column = blockIdx.x / tiles;
    if (routing.spans) {
      const Span span = load(routing.spans + tile % routing.num_spans);
      first_ = span.first * routing.member_rows + tile / routing.num_spans * most_rows;
      all_rows = (span.first + span.members) * routing.member_rows;
      matrix = span.matrix;
    } else {
      first_ = int64_t{tile} * most_rows;
    }
    rows = clamped(all_rows - first_, most_rows);
  }

  __device__ __forceinline__ int64_t out_row(int i) const {
    return routing_.spans ? routing_.row_at(first_ + i) : first_ + i;
  }

  __device__ __forceinline__ int64_t x_row(int i) const {
    return routing_.spans ? routing_.row_at(first_ + i) / routing_.sharing : first_ + i;
  }

  int rows, matrix = 0;  // a block with no rows has nothing to do
  int column;            // which of the tiles of outputs it takes

 private:
  const Routing& routing_;
  int64_t first_;
};

}  // namespace fd
