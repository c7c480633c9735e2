#include "cpu/copy_rows.h"
#include "ops/embedding/gather.h"

namespace fd {

void run_cpu(const GatherParams& params) { copy_rows(params); }

}  // namespace fd
