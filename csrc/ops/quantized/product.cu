#include "cuda/for_each.cuh"
#include "ops/quantized/product.h"

namespace fd {
namespace {

struct Outputs : QuantizedLinearParams {
  FD_SHARED int64_t num_items() const { return out.rows * out.cols; }

  FD_SHARED void process(int64_t item) const {
    const int64_t row = item / out.cols, output = item % out.cols;
    float sum = 0;
    for (int64_t place = 0; place < weight.blocks * kBlock; ++place) {
      if (const int64_t input = weight.input_at(place); input >= 0)
        sum += x[row].real(input) * weight.value(output, place);
    }
    out[row].set_real(output, sum);
  }
};

}  // namespace

void run_cuda(const QuantizedLinearParams& params, Gpu& gpu) {
  for_each_item(Outputs{params}, gpu);
}

}  // namespace fd
