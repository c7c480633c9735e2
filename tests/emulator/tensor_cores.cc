// mma.sync, ldmatrix and cp.async. The layouts are those of the PTX manual, and
// tests/ops/test_tensor_cores.py holds them to CUTLASS's.
//
// The last lane to reach a warp's instruction does the work of all, which keeps it fast.
#include <array>
#include <cstring>

#include "core/dtype.h"
#include "emulator.h"

namespace emulator {
namespace {

constexpr int kLanes = 32, kChunkBytes = 16;
// Shared memory serves 8 lanes' chunks at once, if each lies in another eighth of its 32 banks.
constexpr int kLanesAtOnce = 8;

// Marks the chunk's banks as used, and counts a conflict if they already were.
void use_banks(const void* chunk, uint8_t& used) {
  const int bit = 1 << reinterpret_cast<uintptr_t>(chunk) / kChunkBytes % kLanesAtOnce;
  counts.bank_conflicts += (used & bit) != 0;
  used |= bit;
}

void check_chunk(const void* chunk) {
  if (reinterpret_cast<uintptr_t>(chunk) % kChunkBytes != 0) trap("a misaligned chunk");
  if (!is_shared(chunk, kChunkBytes)) trap("a chunk outside shared memory");
}

template <class T>
std::array<float, 1 << 16> every_value() {
  std::array<float, 1 << 16> values;
  for (size_t bits = 0; bits < values.size(); ++bits) {
    values[bits] = fd::to_float(T{static_cast<uint16_t>(bits)});
  }
  return values;
}

const auto kFloat16Values = every_value<fd::Float16>();
const auto kBFloat16Values = every_value<fd::BFloat16>();

struct Product {
  const float* value_of;  // each 16-bit pattern
  const uint32_t* left;
  uint32_t right[2];
  float* sums;
};

// A card keeps a few more bits within one instruction, and then cuts them off.
[[gnu::no_sanitize("address", "undefined")]] void multiply(void* const* lanes) {
  using Four = float __attribute__((vector_size(16)));
  float left[16][16];
  Four right[16][2], sums[16][2];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Product& own = *static_cast<const Product*>(lanes[lane]);
    const int group = lane / 4, col = lane % 4 * 2;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const auto element = [&](const uint32_t* words) __attribute__((always_inline)) {
        return own.value_of[words[i / 2] >> i % 2 * 16 & 0xffff];
      };
      left[group + (i & 2) * 4][col + (i & 1) + (i & 4) * 2] = element(own.left);
      if (i >= 4) continue;
      right[col + (i & 1) + (i & 2) * 4][group / 4][group % 4] = element(own.right);
      sums[group + (i & 2) * 4][col / 4][col % 4 + (i & 1)] = own.sums[i];
    }
  }
  for (int row = 0; row < 16; ++row) {
    Four low = {}, high = {};
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
      low += left[row][k] * right[k][0];
      high += left[row][k] * right[k][1];
    }
    sums[row][0] += low, sums[row][1] += high;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    float* own = static_cast<const Product*>(lanes[lane])->sums;
    const int group = lane / 4, col = lane % 4 * 2;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) own[i] = sums[group + (i & 2) * 4][col / 4][col % 4 + (i & 1)];
  }
}

struct MatrixLoad {
  const void* row;
  uint32_t* words;
};

template <bool kTransposed>
void deal_matrices(void* const* lanes) {
  const auto of_lane = [&](int lane) { return static_cast<const MatrixLoad*>(lanes[lane]); };
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t elements[8][8];
    uint8_t used_banks = 0;
    for (int row = 0; row < 8; ++row) {
      const void* chunk = of_lane(8 * matrix + row)->row;
      use_banks(chunk, used_banks);
      memcpy(elements[row], chunk, kChunkBytes);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const int row = lane / 4, col = lane % 4 * 2;
      const uint32_t low = kTransposed ? elements[col][row] : elements[row][col];
      const uint32_t high = kTransposed ? elements[col + 1][row] : elements[row][col + 1];
      of_lane(lane)->words[matrix] = low | high << 16;
    }
  }
}

}  // namespace

void mma(bool is_bfloat16, const uint32_t* left, uint32_t right0, uint32_t right1, float* sums) {
  Product own{
      (is_bfloat16 ? kBFloat16Values : kFloat16Values).data(), left, {right0, right1}, sums};
  counts.products += thread_idx.x % kLanes == 0;
  warp_instruction(multiply, &own);
}

void load_matrices(bool is_transposed, const void* row, uint32_t* words) {
  check_chunk(row);
  MatrixLoad own{row, words};
  warp_instruction(is_transposed ? deal_matrices<true> : deal_matrices<false>, &own);
}

// On a card a copy may land at any time until its wait. So until then its target holds poison,
// which both a reader that is too early and one of the old contents will get.
void copy_async(void* to, const void* from, bool is_read) {
  check_chunk(to);
  if (is_read) check_access(from, kChunkBytes, kChunkBytes, false);
  memset(to, kPoison, kChunkBytes);
  AsyncCopies& own = async_copies(thread_idx.x);
  own.pending.push_back({to, is_read ? from : nullptr, own.groups});

  // The lanes' nth copies are taken to be one instruction.
  auto& used_banks = async_copies(thread_idx.x / kLanesAtOnce * kLanesAtOnce).used_banks;
  if (own.started == used_banks.size()) used_banks.push_back(0);
  use_banks(to, used_banks[own.started++]);
}

void commit_copies() { ++async_copies(thread_idx.x).groups; }

void wait_for_copies(int pending_groups) {
  AsyncCopies& own = async_copies(thread_idx.x);
  auto copy = own.pending.begin();
  for (; copy != own.pending.end() && copy->group < own.groups - pending_groups; ++copy) {
    copy->from ? memcpy(copy->to, copy->from, kChunkBytes) : memset(copy->to, 0, kChunkBytes);
  }
  own.pending.erase(own.pending.begin(), copy);
}

}  // namespace emulator
