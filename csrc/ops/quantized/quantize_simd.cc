#include "cpu/threads.h"
#include "ops/linear/columns.h"
#include "ops/quantized/quantize.h"

namespace fd {
namespace {

void quantize_panel(const QuantizeParams& params, int64_t panel, Floats* weights) {
  const QuantizedWeight& out = params.out;
  const auto read = [weights](int64_t place) { return weights[place]; };
  for (int column = 0; column < kPanelWidth; column += kLanes) {
    for (int64_t group = 0; group < out.groups(); ++group) {
      const int64_t block = group * out.group_blocks, blocks = params.blocks_in(group);
      load_columns(params.by_output, panel * kPanelWidth + column, block * kBlock, blocks * kBlock,
                   weights, 1);
      const GroupQuantizer<Floats, Words, decltype(read)> quantizer(out.bits, blocks * kBlock,
                                                                    read);
      const Floats scale = quantizer.choose_scale();
      store_floats(out.scales, out.group_of(panel, block) + column, scale);
      uint32_t* const words = params.words_of(panel, group) + column;
      for (int64_t i = 0; i < blocks * out.bits; ++i)
        store_lanes(words + i * kPanelWidth, quantizer.word(i, scale));
    }
  }
}

}  // namespace

template <>
void run_simd<kIsa>(const QuantizeParams& params) {
  const int64_t cost = params.out.inputs * kPanelWidth * 16;
  parallel_for(params.out.panels(), cost, [&](int64_t begin, int64_t end) {
    const auto weights = scratch_vectors(params.blocks_in(0) * kBlock);
    for (int64_t panel = begin; panel < end; ++panel) quantize_panel(params, panel, weights.get());
  });
}

}  // namespace fd
