// The instructions that multiply bytes and bfloat16s. In the portable build each is a plain
// stand-in, so that any machine can test the kernels that use them.
//
// They are written as assembly, so that one build of a kernel holds every form of it. Run one only
// if `active_products()` has it.
#pragma once

#include "cpu/products.h"
#include "cpu/simd.h"

namespace fd {
namespace {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

// The sum of each two neighbouring products of an unsigned and a signed byte. It must fit 16 bits.
FD_SHARED Shorts multiply_byte_pairs(Words a, Words b) {
#if FD_AVX512
  return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
#elif FD_AVX2
  return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
#else
  return Shorts(a & 0x00ff00ff) * (Shorts(b << 8) >> 8) +
         Shorts(a >> 8 & 0x00ff00ff) * (Shorts(b) >> 8);
#endif
}

// The sum of each two neighbours, times a factor.
FD_SHARED Ints add_short_pairs(Shorts a, int16_t factor) {
#if FD_AVX512
  return Ints(_mm512_madd_epi16(__m512i(a), _mm512_set1_epi16(factor)));
#elif FD_AVX2
  return Ints(_mm256_madd_epi16(__m256i(a), _mm256_set1_epi16(factor)));
#elif defined(__x86_64__)
  return Ints(_mm_madd_epi16(__m128i(a), _mm_set1_epi16(factor)));
#else
  return ((Ints(Words(a) << 16) >> 16) + (Ints(a) >> 16)) * factor;
#endif
}

// VNNI: adds to each lane the four products of its unsigned bytes in `a` and signed ones in `b`.
FD_SHARED Ints add_byte_products(Ints sums, Words a, Words b) {
#if FD_AVX512
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif FD_AVX2
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
  for (int bit = 0; bit < 32; bit += 8)
    sums += Ints(a >> bit & 255) * (Ints(b << (24 - bit)) >> 24);
#endif
  return sums;
}

// Adds to each lane the two products of its bfloat16s. No AVX2 processor has it.
FD_SHARED Floats add_bfloat16_products(Floats sums, Words a, Words b) {
#if FD_AVX512
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
  sums += Floats(a & 0xffff0000) * Floats(b & 0xffff0000);
  sums += Floats(a << 16) * Floats(b << 16);
#endif
  return sums;
}

// AMX: eight registers, each a matrix of up to 16 rows of 16 words. A thread has them while it
// holds one of these. `rows` and `bytes` give each one's shape.
class Tiles {
 public:
  static constexpr int kRows = 16, kColumns = 16;

  struct alignas(64) Shapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16];
    uint8_t rows[16];
  };

  static const Shapes kLargest;

#if FD_AVX512
  explicit Tiles(const Shapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
  ~Tiles() { asm volatile("tilerelease"); }

  template <int kTile>
  FD_SHARED void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  FD_SHARED void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
  }

  template <int kTile>
  FD_SHARED void store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
  }

  // sums[m][n] += a[m][k] times b[k][n], where each word has four bytes, signed in `a` only.
  template <int kSums, int kA, int kB>
  FD_SHARED void add_byte_products() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
  }

  template <int kSums, int kA, int kB>
  FD_SHARED void add_bfloat16_products() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
  }
#else
  explicit Tiles(const Shapes& shapes) : shapes_(shapes) {}

  template <int kTile>
  void zero() {
    memset(words_[kTile], 0, sizeof(words_[kTile]));
  }

  template <int kTile>
  void load(const void* from, int64_t stride) {
    for (int m = 0; m < shapes_.rows[kTile]; ++m)
      memcpy(words_[kTile][m], static_cast<const char*>(from) + m * stride, shapes_.bytes[kTile]);
  }

  template <int kTile>
  void store(void* to, int64_t stride) {
    for (int m = 0; m < shapes_.rows[kTile]; ++m)
      memcpy(static_cast<char*>(to) + m * stride, words_[kTile][m], shapes_.bytes[kTile]);
  }

  template <int kSums, int kA, int kB>
  void add_byte_products() {
    multiply(kSums, kA, kB, [](Words sums, Words a, Words b) {
      return Words(fd::add_byte_products(Ints(sums), b, a));
    });
  }

  template <int kSums, int kA, int kB>
  void add_bfloat16_products() {
    multiply(kSums, kA, kB, [](Words sums, Words a, Words b) {
      return Words(fd::add_bfloat16_products(Floats(sums), a, b));
    });
  }

 private:
  void multiply(int sums, int a, int b, Words (*add)(Words, Words, Words)) {
    // The processor faults too if the shapes disagree.
    if (shapes_.rows[sums] != shapes_.rows[a] || shapes_.bytes[sums] != shapes_.bytes[b] ||
        shapes_.bytes[a] != 4 * shapes_.rows[b]) {
      __builtin_trap();
    }
    for (int m = 0; m < shapes_.rows[a]; ++m) {
      for (int k = 0; k < shapes_.rows[b]; ++k) {
        for (int i = 0; i < kColumns / kLanes; ++i) {
          const Words factor = words_[a][m][k / kLanes][k % kLanes] + Words{};
          words_[sums][m][i] = add(words_[sums][m][i], factor, words_[b][k][i]);
        }
      }
    }
  }

  const Shapes shapes_;
  Words words_[8][kRows][kColumns / kLanes] = {};
#endif
};

inline constexpr Tiles::Shapes Tiles::kLargest{.bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                               .rows = {16, 16, 16, 16, 16, 16, 16, 16}};

// No AVX2 processor has tiles, so that build leaves their forms out.
inline constexpr bool kBuildsTiles = kIsa != Isa::kAvx2;

}  // namespace
}  // namespace fd
