// The ops that touch a few words of each row. No batch is large enough to repay waking a thread.
#include "ops/decode/history.h"
#include "ops/decode/stop.h"
#include "ops/decode/update.h"

namespace fd {

void run_cpu(const HistoryParams& params) {
  for (int64_t row = 0; row < params.num_items(); ++row) params.process(row);
}

void run_cpu(const StopParams& params) {
  for (int64_t row = 0; row < params.num_items(); ++row) params.process(row);
}

void run_cpu(const UpdateParams& params) {
  int64_t done = 0;
  for (int64_t row = 0; row < params.this_time.size; ++row) done += params.advance(row);
  params.report(done);
}

}  // namespace fd
