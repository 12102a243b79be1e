#pragma once
#include <immintrin.h>

#include <cstdint>

constexpr int kLanes = 8, kRegisters = 16;
#include "types.h"

INLINE Vec fused(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec from_half(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
INLINE Shorts bytes_to_shorts(const void* p) { return Shorts(_mm_cvtepi8_epi16(_mm_loadu_si64(p))); }
INLINE Ints bytes_to_ints(const void* p) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
INLINE Ints shorts_to_ints(const void* p) { return Ints(_mm256_cvtepi16_epi32(load<__m128i>(p))); }

INLINE Ints look_up(const uint8_t* table, Ints bytes) {
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(bytes)));
}

constexpr int kShortGroup = 2;
using ShortGroups = __m256i;
INLINE ShortGroups bytes_to_groups(const void* p) { return _mm256_cvtepi8_epi16(load<__m128i>(p)); }

// In assembly, since GCC copies an intrinsic's sums from register to register, and there is none to spare.
#if defined(__AVXVNNI__)
INLINE Ints dot_shorts(Ints sums, ShortGroups w, const int16_t* x) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(w), "x"(load<int32_t>(x) + Ints{}));
  return sums;
}

#define LOCKSTEP_BYTE_OFFSET 128
INLINE Ints dot_bytes(Ints sums, Ints w, const int8_t* x) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(w), "x"(load<int32_t>(x) + Ints{}));
  return sums;
}
#else
INLINE Ints dot_shorts(Ints sums, ShortGroups w, const int16_t* x) {
  asm("vpmaddwd %2, %1, %%ymm15; vpaddd %%ymm15, %0, %0"
      : "+x"(sums)
      : "x"(w), "x"(load<int32_t>(x) + Ints{})
      : "xmm15");
  return sums;
}

INLINE Ints dot_byte_pairs(Ints sums, Ints w, const int8_t* x) {
  asm("vpbroadcastd %2, %%ymm15; vpmaddubsw %%ymm15, %1, %%ymm15; vpaddw %%ymm15, %0, %0"
      : "+x"(sums)
      : "x"(w), "m"(*reinterpret_cast<const int8_t (*)[4]>(x))
      : "xmm15");
  return sums;
}
INLINE Ints add_halves(Ints sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }
#endif
