#include "cuda/for_each.cuh"
#include "ops/quantized/quantize.h"

namespace fd {
namespace {

// It runs once for a model, so a thread simply takes one output's group.
struct Groups : QuantizeParams {
  FD_SHARED int64_t num_items() const { return out.scales.size; }

  FD_SHARED void process(int64_t item) const {
    const int64_t column = item % kPanelWidth, group = item / kPanelWidth % out.groups();
    const int64_t panel = item / kPanelWidth / out.groups(), output = panel * kPanelWidth + column;
    const auto read = [&](int64_t place) {
      const int64_t input = group * out.group_blocks * kBlock + place;
      return output < out.outputs && input < out.inputs ? by_output[output].real(input) : 0;
    };
    const GroupQuantizer<float, uint32_t, decltype(read)> quantizer(
        out.bits, blocks_in(group) * kBlock, read);
    const float scale = quantizer.choose_scale();
    out.scales.set_real(item, scale);
    for (int64_t i = 0; i < blocks_in(group) * out.bits; ++i)
      store(words_of(panel, group) + i * kPanelWidth + column, quantizer.word(i, scale));
  }
};

}  // namespace

void run_cuda(const QuantizeParams& params, Gpu& gpu) { for_each_item(Groups{params}, gpu); }

}  // namespace fd
