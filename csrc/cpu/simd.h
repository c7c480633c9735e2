// Vectors of 32-bit lanes, for files named *_simd.cc. The build compiles each of those once per
// instruction set, so everything here and in them lives in an unnamed namespace.
//
// The types are the compiler's own: arithmetic, comparisons and `?:` work lane by lane, and a
// number on either side is broadcast.
#pragma once

#include "core/dtype.h"
#include "cpu/isa.h"

#ifdef __x86_64__
// GCC 12 warns about the operands that its own AVX-512 intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace fd {
namespace {

inline constexpr Isa kIsa = Isa::FD_ISA;
inline constexpr int kLanes = kIsa == Isa::kAvx512 ? 16 : kIsa == Isa::kAvx2 ? 8 : 4;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

// One bit for each lane, the first lane lowest.
using LaneBits = uint32_t;

// Subtracting zero keeps -0, and compiles to a plain broadcast.
FD_SHARED Floats splat(float x) { return x - Floats{}; }

FD_SHARED Ints lane_index() {
  Ints index;
  for (int lane = 0; lane < kLanes; ++lane) index[lane] = lane;
  return index;
}

// Loads and stores need no alignment.
template <class Lanes>
FD_SHARED Lanes load_lanes(const void* from) {
  Lanes lanes;
  memcpy(&lanes, from, sizeof(lanes));
  return lanes;
}

template <class Lanes>
FD_SHARED void store_lanes(void* to, Lanes lanes) {
  memcpy(to, &lanes, sizeof(lanes));
}

FD_SHARED Floats load_floats(const float* from) { return load_lanes<Floats>(from); }

// The greater of each pair, or `b` where either is NaN.
FD_SHARED Floats max_lanes(Floats a, Floats b) {
#if FD_AVX512
  return _mm512_max_ps(a, b);
#elif FD_AVX2
  return _mm256_max_ps(a, b);
#elif defined(__x86_64__)
  return _mm_max_ps(a, b);
#else
  return greater(a, b);
#endif
}

// Between 16-bit elements in memory and the high halves of lanes.
FD_SHARED Words load_high_halves(const void* from) {
#if FD_AVX512
  return Words(_mm512_cvtepu16_epi32(load_lanes<__m256i>(from))) << 16;
#elif FD_AVX2
  return Words(_mm256_cvtepu16_epi32(load_lanes<__m128i>(from))) << 16;
#elif defined(__x86_64__)
  return Words(_mm_unpacklo_epi16(__m128i{}, _mm_loadu_si64(from)));
#else
  return __builtin_convertvector(load_lanes<HalfWords>(from), Words) << 16;
#endif
}

FD_SHARED void store_high_halves(void* to, Words words) {
#if defined(__x86_64__) && !FD_AVX2 && !FD_AVX512
  const auto halves = __m128i(Ints(words) >> 16);
  _mm_storeu_si64(to, _mm_packs_epi32(halves, halves));
#else
  store_lanes(to, __builtin_convertvector(words >> 16, HalfWords));
#endif
}

FD_SHARED Floats load_floats(const BFloat16* from) { return Floats(load_high_halves(from)); }

FD_SHARED Floats load_floats(const Float16* from) {
#if FD_AVX512
  return _mm512_cvtph_ps(load_lanes<__m256i>(from));
#elif FD_AVX2
  return _mm256_cvtph_ps(load_lanes<__m128i>(from));
#else
  const Words bits = load_high_halves(from), sign = bits & 0x80000000;
  const Ints rest = Ints(bits ^ sign) >> 3;
  // Read as a normal number and as a subnormal one, the right value is the lesser.
  const Floats normal = Floats(rest + (112 << 23)),
               subnormal = Floats(rest + (113 << 23)) - 0x1p-14f;
  const Ints top_exponent = (rest > 0x0f7fffff) & 0x7f800000;  // for infinities and NaNs
  return Floats(Words(Ints(lesser(normal, subnormal)) | top_exponent) | sign);
#endif
}

// These round as from_float does.
FD_SHARED void store_floats(float* to, Floats x) { store_lanes(to, x); }

FD_SHARED void store_floats(BFloat16* to, Floats x) {
  store_high_halves(to, x != x ? 0x7fff0000 : Words(x) + 0x7fff + (Words(x) >> 16 & 1));
}

FD_SHARED void store_floats(Float16* to, Floats x) {
#if FD_AVX512
  store_lanes(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif FD_AVX2
  store_lanes(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words sign = Words(x) & 0x80000000;
  const Floats size = -max_lanes(Floats(Words(x) | 0x80000000), splat(-65536));
  // Adding 2^13 times its power of two leaves the adder a float16's bits of `size`, rounded.
  const Words power = Words(max_lanes(size, splat(0x1p-14f))) & 0x7f800000,
              big = power + (13 << 23);
  const Words bits = ((Words(size + Floats(big)) - big) << 16) + ((power - (113 << 23)) << 3);
  store_high_halves(to, x != x ? 0x7fff0000 : bits | sign);
#endif
}

// a * b + c, fused where the CPU can. The last bit differs between instruction sets.
FD_SHARED Floats multiply_add(Floats a, Floats b, Floats c) {
#if FD_AVX512
  return _mm512_fmadd_ps(a, b, c);
#elif FD_AVX2
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// The lanes in which a >= b.
FD_SHARED LaneBits lanes_at_least(Floats a, Floats b) {
#if FD_AVX512
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif FD_AVX2
  return _mm256_movemask_ps(Floats(a >= b));
#elif defined(__x86_64__)
  return _mm_movemask_ps(Floats(a >= b));
#else
  const Ints bits = (a >= b) & (1 << lane_index());
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// `a` in the chosen lanes and `b` in the rest. The first lane has bit `first_bit`, and bits past
// the last lane are ignored.
FD_SHARED Floats choose(LaneBits chosen, Floats a, Floats b, int first_bit = 0) {
#if FD_AVX512
  return _mm512_mask_blend_ps(chosen >> first_bit, b, a);
#elif FD_AVX2
  return _mm256_blendv_ps(b, a, Floats((chosen + Words{}) << (31 - first_bit - lane_index())));
#else
  const Words lane_bit = (1u + Words{}) << (first_bit + lane_index());
  return (chosen & lane_bit) == lane_bit ? a : b;
#endif
}

FD_SHARED int count_lanes(LaneBits lanes) {
  // The portable build has no popcount instruction, but only four lanes: a table fits one word.
  return kLanes == 4 ? 0x4332322132212110u >> 4 * lanes & 15 : count_bits(lanes);
}

// Notes whether any lane that it was shown was NaN.
class NanWatch {
 public:
#if FD_AVX512
  FD_SHARED void watch(Floats a, Floats b) {
    clean_ = _mm512_mask_cmp_ps_mask(clean_, a, b, _CMP_ORD_Q);
  }
  FD_SHARED bool any() const { return clean_ != 0xffff; }

 private:
  __mmask16 clean_ = 0xffff;
#else
  FD_SHARED void watch(Floats a, Floats b) {
#if FD_AVX2
    seen_ |= Ints(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
#else
    seen_ |= (a != a) | (b != b);
#endif
  }
  FD_SHARED bool any() const {
    return count_lanes(lanes_at_least(Floats(seen_), Floats{})) < kLanes;
  }

 private:
  Ints seen_{};
#endif
};

// The high half of each lane's 64-bit product.
inline constexpr auto multiply_high_lanes = [](Words a, uint32_t factor) {
  using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
  const auto multiply_low_halves = [b = Words{} + factor](Pairs pairs) {
#if FD_AVX512
    return Words(_mm512_mul_epu32(__m512i(pairs), __m512i(b)));
#elif FD_AVX2
    return Words(_mm256_mul_epu32(__m256i(pairs), __m256i(b)));
#elif defined(__x86_64__)
    return Words(_mm_mul_epu32(__m128i(pairs), __m128i(b)));
#else
    return Words((pairs & 0xffffffff) * uint64_t{b[0]});
#endif
  };
  const Ints high_halves = (lane_index() | 1) + (lane_index() & 1) * kLanes;
  return __builtin_shuffle(multiply_low_halves(Pairs(a)), multiply_low_halves(Pairs(a) >> 32),
                           high_halves);
};

template <class Lanes, class Combine>
FD_SHARED auto reduce_lanes(Lanes lanes, Combine combine) {
#pragma GCC unroll 4
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    lanes = combine(lanes, __builtin_shuffle(lanes, lane_index() ^ distance));
  }
  return lanes[0];
}

template <class Lanes>
FD_SHARED auto sum_of(Lanes lanes) {
  return reduce_lanes(lanes, [](Lanes a, Lanes b) { return a + b; });
}

FD_SHARED float max_of(Floats lanes) {
  return reduce_lanes(lanes, [](Floats a, Floats b) { return max_lanes(a, b); });
}

}  // namespace
}  // namespace fd
