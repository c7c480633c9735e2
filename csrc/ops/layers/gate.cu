#include "cuda/for_each.cuh"
#include "cuda/math.cuh"
#include "ops/layers/gate.h"

namespace fd {
namespace {

struct GatedElements : GateParams {
  FD_SHARED int64_t num_items() const { return out.rows * out.cols; }

  __device__ __forceinline__ void process(int64_t item) const {
    const int64_t row = item / out.cols, col = item - row * out.cols;
    out[row].set_real(col, gated(x[row].real(col), by[row].real(col), FastExp{}));
  }
};

}  // namespace

void run_cuda(const GateParams& params, Gpu& gpu) { for_each_item(GatedElements{params}, gpu); }

}  // namespace fd
