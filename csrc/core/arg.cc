#include "core/arg.h"

#include <string>

namespace fd {
namespace {

std::string describe(const Extent& extent) {
  if (extent.min == extent.max) return std::to_string(extent.min);
  if (extent.max != kAnySize.max) {
    return std::to_string(extent.min) + " to " + std::to_string(extent.max);
  }
  return extent.min == 0 ? "any" : std::to_string(extent.min) + " or more";
}

template <class Extents>
std::string describe_shape(const Extents& extents) {
  std::string text;
  for (const Extent extent : extents) text += (text.empty() ? "" : ", ") + describe(extent);
  return "[" + text + "]";
}

}  // namespace

void Arg::expect(DTypes dtypes) const {
  if (!is_tensor || dtypes.has(dtype)) return;
  std::string names;
  for (int i = 0; i < kNumDTypes; ++i) {
    if (dtypes.has(DType(i))) names.append(names.empty() ? "" : " or ").append(kDTypeNames[i]);
  }
  fail(ErrorKind::kType, name(), " must have dtype ", names, ", got ", name_of(dtype));
}

void Arg::expect(DTypes dtypes, std::initializer_list<Extent> extents) const {
  if (!is_tensor) return;
  expect(dtypes);
  bool fits = rank == static_cast<int>(extents.size());
  for (int dim = 0; fits && dim < rank; ++dim) fits = extents.begin()[dim].has(sizes[dim]);
  if (!fits) reject("must have shape ", describe_shape(extents), ", got ", describe_shape(shape()));
}

int64_t Arg::integer_in(Extent range) const {
  if (!range.has(integer)) {
    reject("must be ", range.min == 0 && range.max == kAnySize.max ? "0 or more" : describe(range),
           ", got ", integer);
  }
  return integer;
}

AnyVector Arg::any_vector(DTypes dtypes, Extent size) const {
  if (!is_tensor) return {};
  rank == 2 ? expect(dtypes, {size, 1}) : expect(dtypes, {size});
  return {static_cast<char*>(data), dtype, sizes[0], strides[0]};
}

AnyMatrix Arg::any_matrix(DTypes dtypes, Extent rows, Extent cols) const {
  if (!is_tensor) return {};
  expect(dtypes, {rows, cols});
  // An empty tensor may have no memory at all, so every row must start where the first does.
  const int64_t row_stride = sizes[1] == 0 ? 0 : strides[0];
  const int64_t col_stride = sizes[1] > 1 ? strides[1] : 1;
  return {static_cast<char*>(data), dtype, sizes[0], sizes[1], row_stride, col_stride};
}

FlatIntegers Arg::flat_integers() const {
  expect(kIntegers);
  FlatIntegers flat{{static_cast<char*>(data), dtype, numel(), 1}, 1, {1}, {0}};
  for (int dim = 0; dim < rank; ++dim) {
    if (sizes[dim] == 1) continue;
    int last = flat.rank - 1;
    const bool merges = flat.sizes[last] == 1 || flat.strides[last] == sizes[dim] * strides[dim];
    if (!merges) flat.sizes[last = flat.rank++] = 1;
    flat.sizes[last] *= sizes[dim];
    flat.strides[last] = strides[dim];
  }
  return flat;
}

AnyVector Arg::per_row_values(DTypes dtypes, Extent rows) const {
  if (!is_tensor || rank > 0) return any_vector(dtypes, rows);
  expect(dtypes);
  return {static_cast<char*>(data), dtype, rows.min, 0};
}

}  // namespace fd
