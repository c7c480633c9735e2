#include <algorithm>

#include "cpu/threads.h"
#include "ops/linear/linear.h"

namespace fd {

void run_cpu(const PanelRowsParams& params) {
  const int64_t width = params.out.cols;
  parallel_for(params.ids.size, width * 64, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      float* const out = params.out[i].data;
      const int64_t id = params.ids.integer(i);
      if (id < params.vocab_start || id - params.vocab_start >= params.rows) {
        std::fill_n(out, width, 0.0f);
        continue;
      }
      const int64_t row = id - params.vocab_start;
      with_float_type(params.panels.dtype, [&]<class T>(T) {
        const Matrix<T> panel = params.panels[row / kPanelWidth].as<T>();
        for (int64_t k = 0; k < width; ++k) out[k] = to_float(panel[k][row % kPanelWidth]);
      });
    }
  });
}

}  // namespace fd
