// The instructions of sm_80 that feed and run the tensor cores. The emulator replaces this header.
// A kernel that calls them may be launched only if `uses_tensor_cores`.
#pragma once

#include <cuda_runtime.h>

#include "cuda/fragments.cuh"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define FD_SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
#define FD_SM80_ASM(...) asm volatile("trap; // " __VA_ARGS__)
#endif

namespace fd {

// The whole warp computes sums + left x right. Each of the two right words is an 8 x 8 matrix whose
// rows are the right operand's columns: the first has their first 8 elements.
template <class T>
__device__ __forceinline__ Sums mma(const Fragment& left, uint32_t right0, uint32_t right1,
                                    Sums sums) {
#define FD_MMA(type)                                                                             \
  FD_SM80_ASM("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                             \
              ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(     \
                  sums.values[0]),                                                               \
              "+f"(sums.values[1]), "+f"(sums.values[2]),                                        \
              "+f"(sums.values[3]) : "r"(left.words[0]), "r"(left.words[1]), "r"(left.words[2]), \
              "r"(left.words[3]), "r"(right0), "r"(right1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    FD_MMA("bf16");
  } else {
    FD_MMA("f16");
  }
#undef FD_MMA
  return sums;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The whole warp reads four matrices from shared memory. Lane i points to the aligned chunk that is
// row i % 8 of matrix i / 8.
template <bool kTransposed>
__device__ __forceinline__ Fragment load_matrices(const void* row) {
  Fragment loaded;
#define FD_LDMATRIX(order)                                                   \
  FD_SM80_ASM("ldmatrix.sync.aligned.m8n8.x4" order                          \
              ".shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(loaded.words[0]), \
              "=r"(loaded.words[1]), "=r"(loaded.words[2]),                  \
              "=r"(loaded.words[3]) : "r"(shared_address(row)) : "memory")
  if constexpr (kTransposed) {
    FD_LDMATRIX(".trans");
  } else {
    FD_LDMATRIX("");
  }
#undef FD_LDMATRIX
  return loaded;
}

// Starts to copy an aligned chunk from global to shared memory, or to write zeros and read nothing.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool is_read) {
  FD_SM80_ASM("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" : : "r"(shared_address(to)),
              "l"(__cvta_generic_to_global(from)), "r"(is_read ? 16 : 0) : "memory");
}

// Makes a group, which may be empty, of this thread's copies since the last.
__device__ __forceinline__ void commit_copies() {
  FD_SM80_ASM("cp.async.commit_group;" : : : "memory");
}

// Waits for all of this thread's groups but the latest kPending. Others need a barrier too.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  FD_SM80_ASM("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Two floats, rounded to T, as a word of a fragment.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    FD_SM80_ASM("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    FD_SM80_ASM("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// a * b + c, in each half of words that hold a pair of T.
template <class T>
__device__ __forceinline__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    FD_SM80_ASM("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    FD_SM80_ASM("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

// (word & mask) ^ flips. Given two constants, the compiler would make two instructions of it.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, (0xf0 & 0xcc) ^ 0xaa;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

// The two bytes of a word's low or high half, each in a half of its own.
__device__ __forceinline__ uint32_t spread_bytes(uint32_t word, bool of_high_half) {
  return __byte_perm(word, 0, of_high_half ? 0x4342 : 0x4140);
}

}  // namespace fd

#undef FD_SM80_ASM
