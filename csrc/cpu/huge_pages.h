#pragma once

#include <cstdint>

namespace fd {

// For a new output. A large one often comes straight from the system, and faulting it in 4 KiB at a
// time costs ten times more than writing it. NumPy asks for huge pages; Paddle and PyTorch do not.
void prefer_huge_pages(void* data, int64_t bytes);

}  // namespace fd
