#pragma once
#include <immintrin.h>

#include <cstdint>

constexpr int kLanes = 16, kRegisters = 32;
#include "types.h"

// The masked forms compile to the same instructions, without the uninitialized operand that GCC 12 warns about.
INLINE Vec fused(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec from_half(Shorts bits) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits)); }
INLINE Shorts bytes_to_shorts(const void* p) { return Shorts(_mm256_cvtepi8_epi16(load<__m128i>(p))); }
INLINE Ints bytes_to_ints(const void* p) { return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(p))); }
INLINE Ints shorts_to_ints(const void* p) { return Ints(_mm512_maskz_cvtepi16_epi32(0xffff, load<__m256i>(p))); }

INLINE Ints look_up(const uint8_t* table, Ints bytes) {
  return Ints(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table)), __m512i(bytes)));
}

constexpr int kShortGroup = 2;
using ShortGroups = __m512i;
INLINE ShortGroups bytes_to_groups(const void* p) { return _mm512_cvtepi8_epi16(load<__m256i>(p)); }

// In assembly, since GCC copies an intrinsic's sums from register to register.
#if defined(__AVX512VNNI__)
INLINE Ints dot_shorts(Ints sums, ShortGroups w, const int16_t* x) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(load<int32_t>(x) + Ints{}));
  return sums;
}

#define LOCKSTEP_BYTE_OFFSET 128
INLINE Ints dot_bytes(Ints sums, Ints w, const int8_t* x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(load<int32_t>(x) + Ints{}));
  return sums;
}
#else
INLINE Ints dot_shorts(Ints sums, ShortGroups w, const int16_t* x) {
  Ints products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(w), "v"(load<int32_t>(x) + Ints{}));
  return sums;
}

INLINE Ints dot_byte_pairs(Ints sums, Ints w, const int8_t* x) {
  Ints products;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
      : "+v"(sums), "=&v"(products)
      : "v"(w), "v"(load<int32_t>(x) + Ints{}));
  return sums;
}
INLINE Ints add_halves(Ints sums) { return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1))); }
#endif
