#include "cpu/threads.h"
#include "ops/padding/pack.h"

namespace fd {

void run_cpu(const StartsParams& params) {
  for (int64_t row = 0, sum = 0; row < params.starts.size; sum += params.length(row++))
    params.write(row, sum);
}

void run_cpu(const PackParams& shared_params) {
  for (int64_t row = 0; row < shared_params.cu_seqlens_q.size; ++row) {
    shared_params.write_boundary(row);
  }
  constexpr int64_t kBytesPerToken = 20;
  parallel_for(shared_params.packed_ids.size, kBytesPerToken, [&](int64_t token, int64_t end) {
    // The compiler can see that no store changes a local copy, and keeps it in registers.
    const PackParams params = shared_params;
    const Boundaries& boundaries = params.boundaries;
    for (int64_t row = boundaries.row_of(token); token < end; ++row) {
      const int64_t row_end = row + 1 < boundaries.batch ? lesser(boundaries[row + 1], end) : end;
      for (; token < row_end; ++token) params.write_token(token, row);
    }
  });
}

}  // namespace fd
