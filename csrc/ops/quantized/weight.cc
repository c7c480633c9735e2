#include "ops/quantized/weight.h"

#include "cpu/products.h"

namespace fd {
namespace {

template <class... Sizes>
AnyVector read_flat(const Arg& arg, DTypes dtypes, int64_t stack, Sizes... sizes) {
  if (!arg.is_tensor) return {};
  stack == kNone ? arg.expect(dtypes, {sizes...}) : arg.expect(dtypes, {stack, sizes...});
  if (!arg.is_contiguous()) arg.reject("must be contiguous");
  return {static_cast<char*>(arg.data), arg.dtype, arg.numel()};
}

}  // namespace

int64_t read_group_size(const Arg& group_size) {
  const int64_t size = group_size.integer_in({1, INT32_MAX});
  if (size % kBlock) group_size.reject("must be a multiple of ", kBlock, ", got ", size);
  return size / kBlock;
}

QuantizedWeight read_quantized(const Arg* fields, int64_t stack) {
  const auto& [words, scales, zeros, order, in_features, out_features, group_size] =
      *reinterpret_cast<const Arg(*)[7]>(fields);
  QuantizedWeight weight{.inputs = in_features.integer_in({1, INT32_MAX}),
                         .outputs = out_features.integer_in({1, INT32_MAX}),
                         .group_blocks = read_group_size(group_size)};
  const int64_t panels = weight.panels(), fewest = ceil_div(weight.inputs, kBlock);
  const Extent blocks = order.is_tensor ? at_least(fewest) : fewest;
  const AnyVector flat =
      read_flat(words, DType::kInt32, stack, panels, blocks, kAnySize, kPanelWidth);
  weight.words = flat.as<const uint32_t>().data;
  weight.blocks = words.size(words.rank - 3), weight.bits = words.size(words.rank - 2);
  if (!scales.is_tensor && !zeros.is_tensor && !order.is_tensor && weight.bits == 16) {
    if (!words.device.is_cpu() || active_products() < Products::kBFloat16)
      words.reject("can have 16 bits only on a CPU with bfloat16 products");
    return weight;
  }
  if (weight.bits != 4 && weight.bits != 8)
    words.reject("must have 4 or 8 words for a block, got ", weight.bits);
  if (!scales.is_tensor) scales.reject("must be given with ", words.name());
  weight.scales = read_flat(scales, kFloats, stack, panels, weight.groups(), kPanelWidth);
  weight.zeros = read_flat(zeros, scales.dtype, stack, panels, weight.groups(), kPanelWidth);
  weight.order = read_flat(order, DType::kInt32, stack, weight.blocks * kBlock).as<const int32_t>();
  return weight;
}

}  // namespace fd
