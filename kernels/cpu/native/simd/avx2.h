#pragma once
#include <immintrin.h>

#include <cstdint>

constexpr int kLanes = 8, kRegisters = 16;
#include "types.h"

INLINE Vec fused(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec from_half(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
INLINE Shorts to_half(Vec x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Shorts bytes_to_shorts(const void* p) { return Shorts(_mm_cvtepi8_epi16(_mm_loadu_si64(p))); }
INLINE Ints bytes_to_ints(const void* p) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
