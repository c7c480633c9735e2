#include "cuda/for_each.cuh"
#include "cuda/math.cuh"
#include "ops/layers/rescale.h"

namespace fd {
namespace {

struct Elements : RescaleParams {
  FD_SHARED int64_t num_items() const { return out.rows * out.cols; }

  __device__ __forceinline__ void process(int64_t item) const {
    const int64_t row = item / out.cols, col = item - row * out.cols;
    const float value = x.values[row].real(col);
    const float scaled = (x.bias.data ? value + x.bias.real(col) : value) * scale;
    const float capped = softcap > 0 ? soft_cap(scaled, softcap) : scaled;
    out[row].set_real(col, addend.data ? capped + addend[row].real(col) : capped);
  }
};

}  // namespace

void run_cuda(const RescaleParams& params, Gpu& gpu) { for_each_item(Elements{params}, gpu); }

}  // namespace fd
