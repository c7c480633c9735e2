#include "core/sequences.h"

#include <algorithm>

#include "core/call.h"

namespace fd {
namespace {

void check_offsets(const Arg& cu_seqlens, const Arg& packed) {
  const AnyVector offsets = cu_seqlens.any_vector(kIntegers);
  for (int64_t i = 0, previous = 0; i < offsets.size; previous = offsets.integer(i++)) {
    const int64_t offset = offsets.integer(i);
    if (!within(offset, packed.size(0) + 1)) {
      cu_seqlens.reject("is ", offset, " in row ", i, ", but ", packed.name(), " has ",
                        packed.size(0), " rows");
    }
    if (offset < previous)
      cu_seqlens.reject("falls from ", previous, " to ", offset, " in row ", i);
  }
}

void check_slots(const Arg& cu_seqlens, const Arg& slots, const Arg& past_lens, const Arg& state,
                 int64_t capacity) {
  const AnyVector offsets = cu_seqlens.any_vector(kIntegers), slot_of = slots.any_vector(kIntegers),
                  past_of = past_lens.any_vector(kIntegers);
  std::vector<std::pair<int64_t, int64_t>> users;  // slot and row
  users.reserve(slot_of.size);
  for (int64_t row = 0; row < slot_of.size; ++row) {
    const int64_t length = offsets.integer(row + 1) - offsets.integer(row);
    const int64_t slot = slot_of.integer(row), past = past_of.integer(row);
    if (length == 0 || slot < 0) continue;
    if (slot >= state.size(0)) {
      slots.reject("is ", slot, " in row ", row, ", but ", state.name(), " has ", state.size(0),
                   " slots");
    }
    if (past < 0) past_lens.reject("must be 0 or more, got ", past, " in row ", row);
    if (past > capacity - length) {
      past_lens.reject("is ", past, " in row ", row, ", which adds ", length, ", but a slot of ",
                       state.name(), " holds ", capacity, " tokens");
    }
    users.emplace_back(slot, row);
  }
  std::ranges::sort(users);
  for (size_t i = 1; i < users.size(); ++i) {
    if (users[i].first == users[i - 1].first) {
      slots.reject("gives slot ", users[i].first, " to both row ", users[i - 1].second, " and row ",
                   users[i].second);
    }
  }
}

}  // namespace

Sequences read_sequences(Call& call, const Arg& cu_seqlens, const Arg& slots, const Arg& past_lens,
                         const Arg& state, int64_t capacity) {
  const AnyVector offsets = cu_seqlens.any_vector(kIntegers, at_least(1));
  const Sequences sequences{.cu_seqlens = offsets,
                            .slots = slots.any_vector(kIntegers, offsets.size - 1),
                            .past_lens = past_lens.any_vector(kIntegers, offsets.size - 1),
                            .num_rows = call.args[0].size(0),
                            .num_slots = state.size(0),
                            .capacity = capacity,
                            .bad_offset = call.alarm(cu_seqlens),
                            .bad_slot = call.alarm(slots),
                            .bad_past = call.alarm(past_lens)};
  if (call.checks_contents()) {
    const Arg host_offsets = call.on_host(cu_seqlens);
    check_offsets(host_offsets, call.args[0]);
    check_slots(host_offsets, call.on_host(slots), call.on_host(past_lens), state, capacity);
  }
  return sequences;
}

}  // namespace fd
