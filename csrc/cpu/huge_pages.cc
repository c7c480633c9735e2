#include "cpu/huge_pages.h"

#include <sys/mman.h>

namespace fd {

void prefer_huge_pages(void* data, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;  // it may hold no whole one
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (address + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a refusal does no harm
}

}  // namespace fd
