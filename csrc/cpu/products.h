// Which of the processor's instructions for narrow products the kernels use, beside those of their
// instruction set. See product_instructions.h.
#pragma once

namespace fd {

// Each has those before it.
enum class Products { kPlain, kVnni, kBFloat16, kAmx };

Products active_products();

}  // namespace fd
