// A weight of 4 or 8 bits, in one layout for every device.
//
// A weight is `(level - zero) * scale`, where a level is an unsigned integer. Outputs come in
// panels of 32, as in linear.h, and inputs in *blocks* of 32. A *group* is one or more whole
// blocks, which share a scale and a zero.
//
//   words   int32 [panels, blocks, bits, 32]   the last axis runs over a panel's outputs
//   scales  float [panels, groups, 32]
//   zeros   as scales, or absent for 2^(bits - 1)
//   order   int32 [blocks * 32], or absent: the input at each place, or -1 at a place that has none
//
// With 8 bits, byte b of word w is place 4w + b of its block. With 4 bits its low half is place
// 8w + b and its high half place 8w + 4 + b. Either way a mask gives four neighbouring inputs of
// one output in 32 bits, which is what every CPU's integer products take.
//
// A CPU with bfloat16 products also takes 16 bits. A word then has the bfloat16 values of two
// neighbouring places, and there are no scales, zeros or order.
#pragma once

#include "core/arg.h"
#include "ops/linear/linear.h"

namespace fd {

inline constexpr int kBlock = 32;

struct QuantizedWeight {
  const uint32_t* words = nullptr;
  AnyVector scales, zeros;
  Vector<const int32_t> order;
  int bits = 0;
  int64_t inputs, outputs, blocks, group_blocks;

  FD_SHARED int64_t panels() const { return ceil_div(outputs, kPanelWidth); }
  FD_SHARED int64_t groups() const { return ceil_div(blocks, group_blocks); }
  FD_SHARED int middle() const { return 1 << (bits - 1); }

  FD_SHARED const uint32_t* words_of(int64_t panel, int64_t block) const {
    return words + (panel * blocks + block) * bits * kPanelWidth;
  }

  // The index in `scales` and `zeros` of the panel's first output.
  FD_SHARED int64_t group_of(int64_t panel, int64_t block) const {
    return (panel * groups() + block / group_blocks) * kPanelWidth;
  }

  // -1 for a place that only fills its block.
  FD_SHARED int64_t input_at(int64_t place) const {
    const int64_t input = order.data ? order[place] : place;
    return within(input, inputs) ? input : -1;
  }

  // Of a place in a block: which word has it, and at which bit.
  FD_SHARED static int word_of(int bits, int place) { return place * bits / 32; }
  FD_SHARED static int shift_of(int bits, int place) {
    return place % 4 * 8 + (bits == 4 ? place & 4 : 0);
  }

  FD_SHARED float value(int64_t output, int64_t place) const {
    const int64_t panel = output / kPanelWidth, column = output % kPanelWidth;
    const int64_t block = place / kBlock, group = group_of(panel, block) + column;
    const uint32_t word =
        load(words_of(panel, block) + word_of(bits, place % kBlock) * kPanelWidth + column);
    if (bits == 16) return to_float(BFloat16{uint16_t(word >> place % 2 * 16)});
    const float level = word >> shift_of(bits, place % kBlock) & ((1 << bits) - 1);
    return (level - (zeros.data ? zeros.real(group) : middle())) * scales.real(group);
  }

  // In a stack, each tensor has one more axis in front.
  FD_SHARED QuantizedWeight of_stack(int64_t index) const {
    QuantizedWeight one = *this;
    const int64_t count = panels() * groups() * kPanelWidth;
    one.words = words_of(index * panels(), 0);
    if (scales.data) one.scales = scales.slice(index * count, count);
    if (zeros.data) one.zeros = zeros.slice(index * count, count);
    if (order.data) one.order = {order.data + index * blocks * kBlock, blocks * kBlock};
    return one;
  }
};

// From seven arguments in a row, which are the fields of Python's QuantizedWeight. `stack` is the
// length of the axis in front, or kNone.
QuantizedWeight read_quantized(const Arg* fields, int64_t stack = kNone);

// The number of blocks in a group of this size.
int64_t read_group_size(const Arg& group_size);

}  // namespace fd
