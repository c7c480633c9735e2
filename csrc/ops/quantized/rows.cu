// A lookup of every row widens a whole weight for a large product, so it must run at memory's
// speed. A thread takes eight places of a few blocks. Its warp reads whole sectors if the ids are
// in order.
#include "cuda/fragments.cuh"
#include "cuda/reduce.cuh"
#include "ops/quantized/lookup.h"
#include "ops/quantized/widen.cuh"

namespace fd {
namespace {

constexpr int kThreads = 128, kLanesInRow = kBlock / kChunk, kRows = kThreads / kLanesInRow;
constexpr int kBlocksAtOnce = 4;

template <class T>
struct alignas(16) Chunk {
  T values[kChunk];
};

template <class T>
__global__ void __launch_bounds__(kThreads, 6)
    quantized_rows_kernel(FD_PARAMS QuantizedRowsParams params) {
  wait_for_kernel_before();
  const QuantizedWeight& table = params.table;
  const unsigned blocks = table.blocks, group_blocks = table.group_blocks;
  const unsigned across = ceil_div(blocks, kBlocksAtOnce);
  const int64_t row = int64_t{blockIdx.x / across} * kRows + threadIdx.x / kLanesInRow;
  if (row >= params.out.rows) return;
  const int64_t output = params.output_of(row);
  const int64_t panel = output / kPanelWidth, column = output % kPanelWidth;
  const int64_t first_group = panel * ceil_div(blocks, group_blocks);
  const int place = threadIdx.x % kLanesInRow * kChunk, mask = (1 << table.bits) - 1;

  const unsigned first_block = blockIdx.x % across * kBlocksAtOnce;
  Chunk<T> chunks[kBlocksAtOnce] = {};
  if (output >= 0) {
#pragma unroll
    for (int i = 0; i < kBlocksAtOnce; ++i) {
      const unsigned block = lesser(first_block + i, blocks - 1);
      const int64_t group = (first_group + block / group_blocks) * kPanelWidth + column;
      const float scale = table.scales.real(group);
      const float zero = table.zeros.data ? table.zeros.real(group) : table.middle();
#pragma unroll
      for (int at = 0; at < kChunk; at += 4) {
        const int word = table.word_of(table.bits, place + at);
        const uint32_t levels = load(table.words_of(panel, block) + word * kPanelWidth + column) >>
                                table.shift_of(table.bits, at);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float level = small_to_float(levels >> 8 * j & mask);
          chunks[i].values[at + j] = from_float<T>((level - zero) * scale);
        }
      }
    }
  }

  const Vector<T> out = params.out.as<T>()[row];
  const bool is_aligned = reinterpret_cast<uintptr_t>(out.data) % alignof(Chunk<T>) == 0;
#pragma unroll
  for (int i = 0; i < kBlocksAtOnce; ++i) {
    const int64_t col = int64_t{first_block + i} * kBlock + place;
    if (is_aligned && col + kChunk <= out.size) {
      store(reinterpret_cast<Chunk<T>*>(out.data + col), chunks[i]);
      continue;
    }
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      if (col + j < out.size) out.set(col + j, chunks[i].values[j]);
    }
  }
}

}  // namespace

void run_cuda(const Each<QuantizedRowsParams>& each, Gpu& gpu) {
  const QuantizedRowsParams& params = each.params;
  const int64_t blocks =
      ceil_div(params.out.rows, kRows) * ceil_div(params.table.blocks, kBlocksAtOnce);
  with_float_type(params.out.dtype, [&]<class T>(T) {
    launch_early(quantized_rows_kernel<T>, {blocks, kThreads}, gpu, params);
  });
}

}  // namespace fd
