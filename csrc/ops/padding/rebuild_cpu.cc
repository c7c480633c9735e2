#include "cpu/copy_rows.h"
#include "ops/padding/rebuild.h"

namespace fd {

void run_cpu(const RebuildParams& params) { copy_rows(params); }

}  // namespace fd
