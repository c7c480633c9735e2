#include "ops/speculation/outputs.h"

namespace fd {

void run_cpu(const OutputOffsetsParams& params) {
  const Boundaries& boundaries = params.boundaries;
  for (int64_t row = 0; row < boundaries.batch; ++row) {
    params.row_offsets.set(row, params.padding_before(row));
  }
  for (int64_t token = 0, row = 0; token < params.token_offsets.size; ++token) {
    while (row + 1 < boundaries.batch && boundaries[row + 1] <= token) ++row;
    params.write_token(token, row);
  }
}

}  // namespace fd
