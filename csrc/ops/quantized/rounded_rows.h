// Rows of activations as the CPU's integer products take them: each block is rounded to int8.
#pragma once

#include <vector>

#include "cpu/simd_math.h"
#include "cpu/threads.h"
#include "ops/quantized/weight.h"

namespace fd {
namespace {

inline constexpr int kQuads = kBlock / 4;  // the words that a block's bytes fill

// With two planes a value is `16 * first + second`, and each of those is from -8 to 8.
template <int kPlanes>
struct RoundedBlock {
  uint32_t quads[kPlanes][kQuads];
  float scale, sum;  // of the integers
};

FD_SHARED void store_bytes(void* to, const Ints (&values)[kBlock / kLanes]) {
#if FD_AVX2
  const auto shorts = [&](int i) {
    return _mm256_packs_epi32(__m256i(values[i]), __m256i(values[i + 1]));
  };
  const auto quads = Ints(_mm256_packs_epi16(shorts(0), shorts(2)));
  store_lanes(to, __builtin_shuffle(quads, Ints{0, 4, 1, 5, 2, 6, 3, 7}));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  for (int i = 0; i < kBlock / kLanes; ++i)
    store_lanes(static_cast<char*>(to) + i * kLanes, __builtin_convertvector(values[i], Bytes));
#endif
}

template <int kPlanes>
FD_SHARED void round_block(const AnyVector& row, int64_t first, RoundedBlock<kPlanes>& block) {
  constexpr int kVectors = kBlock / kLanes;
  Floats x[kVectors];
  Ints sizes{};  // as integers, among which NaN is the greatest
  FD_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    x[i] = load_floats(row, first + i * kLanes);
    sizes = greater(sizes, Ints(x[i]) & INT32_MAX);
  }
  const float size =
      bit_cast<float>(reduce_lanes(sizes, [](Ints a, Ints b) { return greater(a, b); }));
  // A smaller block, whose factor would overflow, is zeros. One that is not finite spoils its row.
  const float factor = size >= 0x1p-120f ? 127 / size : 0;
  block.scale = size < kInfinity ? size / 127 : size - size;

  constexpr float kRounder = 0x1.8p23f;
  Ints planes[2][kVectors], sums{};
  FD_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    const Ints value = Ints(Words(x[i] * factor + kRounder) << 24) >> 24;
    planes[0][i] = kPlanes == 1 ? value : (value + 8) >> 4;
    planes[1][i] = value - 16 * planes[0][i];
    sums += value;
  }
  for (int plane = 0; plane < kPlanes; ++plane) store_bytes(block.quads[plane], planes[plane]);
  block.sum = sum_of(sums);
}

// Rows [first, first + count) of x, by block and then by row. `spare` more may be read at the end.
// The memory is the thread's own, and lasts until its next call.
template <int kPlanes>
const RoundedBlock<kPlanes>* round_rows(const AnyMatrix& x, int64_t first, int count, int spare,
                                        const QuantizedWeight& weight) {
  thread_local std::vector<RoundedBlock<kPlanes>> memory;
  memory.resize(greater<size_t>(memory.size(), weight.blocks * count + spare));
  RoundedBlock<kPlanes>* const blocks = memory.data();
  parallel_for(count, weight.blocks * kBlock * sizeof(float), [&](int64_t begin, int64_t end) {
    std::vector<float> ordered(weight.order.size);
    for (int64_t i = begin; i < end; ++i) {
      AnyVector row = x[first + i];
      if (weight.order.data) {
        for (int64_t place = 0; place < weight.order.size; ++place) {
          const int64_t input = weight.input_at(place);
          ordered[place] = input < 0 ? 0 : row.real(input);
        }
        row = {reinterpret_cast<char*>(ordered.data()), DType::kFloat32, weight.order.size};
      }
      for (int64_t block = 0; block < weight.blocks; ++block)
        round_block(row, block * kBlock, blocks[block * count + i]);
    }
  });
  return blocks;
}

}  // namespace
}  // namespace fd
