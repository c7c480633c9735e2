#include "cpu/huge_pages.h"

#include <sys/mman.h>

namespace fd {

void prefer_huge_pages(void* data, int64_t bytes) {
  // Below this, malloc soon learns to reuse memory, and there are no faults to save.
  constexpr int64_t kAlwaysFresh = 32 << 20;
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < kAlwaysFresh) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a refusal does no harm
}

}  // namespace fd
