// Arithmetic that gives the same bits at every vector width: only exactly rounded operations, in a fixed order.
#pragma once
#if defined(LOCKSTEP_SIMD)
#include LOCKSTEP_SIMD
#elif defined(__AVX512F__)
#include "simd/avx512.h"
#elif defined(__AVX2__)
#include "simd/avx2.h"
#else
#include "simd/neon.h"
#endif

#include <algorithm>
#include <limits>

using Index = int64_t;
constexpr float kInfinity = std::numeric_limits<float>::infinity(), kNan = std::numeric_limits<float>::quiet_NaN();

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }
// Both give `b` where `a` is NaN.
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }
INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec clamped(Vec x, float limit) { return smaller(larger(x, splat(-limit)), splat(limit)); }
INLINE Vec magnitude(Vec x) { return Vec(Words(x) & 0x7fffffff); }
INLINE Vec nearest_whole(Vec x) { return x + 0x1.8p23f - 0x1.8p23f; }

INLINE Ints indices_from(Index first) {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kIndices) + int32_t(first);
}

// For the end of a row, where only `count` floats may be touched. Missing lanes read as zero.
INLINE Vec load_up_to(const float* from, Index count) {
  if (count >= kLanes) [[likely]]
    return load(from);
  float part[kLanes] = {};
  if (count > 0) std::memcpy(part, from, count * sizeof(float));
  return load(part);
}

INLINE void store_up_to(float* to, Vec x, Index count) {
  if (count >= kLanes) [[likely]]
    return store(to, x);
  float part[kLanes];
  store(part, x);
  if (count > 0) std::memcpy(to, part, count * sizeof(float));
}

// Rearranges the vectors' elements: lane 0 of each, then lane 1 of each, and so on. kLanes vectors are transposed.
// With a `Width`, so many lanes move as one.
template <int Width = 1, class Vector, int Count>
INLINE void interleave(Vector (&x)[Count]) {
  const Ints lanes = indices_from(0), units = lanes / Width;
  const Ints picks = (units >> 1) * Width + lanes % Width + (units & 1) * kLanes;
  UNROLL for (int done = 1; done < Count; done *= 2) {
    Vector zipped[Count];
    UNROLL for (int i = 0; i < Count; i++) {
      zipped[i] = __builtin_shuffle(x[i / 2], x[(i + Count) / 2], picks + i % 2 * kLanes / 2);
    }
    UNROLL for (int i = 0; i < Count; i++) x[i] = zipped[i];
  }
}

// Every sum along a row runs in 16 lanes, whatever the vector width: element i goes to lane i % 16.
constexpr int kSumLanes = 16;

// `term(i)` gives elements i to i + kLanes, and is asked up to the next multiple of kSumLanes.
template <class Term>
INLINE float sum_over(Index count, Term term) {
  Vec sums[kSumLanes / kLanes] = {};
  auto add = [&](Index i) __attribute__((always_inline)) {
    UNROLL for (int part = 0; part < kSumLanes / kLanes; part++) sums[part] += term(i + part * kLanes);
  };
  if (__builtin_constant_p(count)) {  // unrolling any other would only bloat it
    UNROLL for (Index i = 0; i < count; i += kSumLanes) add(i);
  } else {
    for (Index i = 0; i < count; i += kSumLanes) add(i);
  }
  UNROLL for (int half = kSumLanes / kLanes / 2; half > 0; half /= 2) {
    UNROLL for (int part = 0; part < half; part++) sums[part] += sums[part + half];
  }
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) sums[0] += __builtin_shuffle(sums[0], indices_from(0) ^ half);
  return sums[0][0];
}

template <class Term>
INLINE float max_over(Index count, Term term) {
  Vec best = splat(-kInfinity);
  for (Index i = 0; i < count; i += kLanes) best = larger(term(i), best);
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    best = larger(__builtin_shuffle(best, indices_from(0) ^ half), best);
  }
  return best[0] + 0.0f;  // which of +0 and -0 won would follow the vector width
}

constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// For `x` within 88 of zero. A NaN stays one.
INLINE Vec bounded_exponential(Vec x) {
  constexpr float kRounder = 0x1.8p23f;
  Vec shifted = fused(x, splat(1.44269504f), splat(kRounder)), whole = shifted - kRounder;
  Vec rest = fused(whole, splat(-kLn2Low), fused(whole, splat(-kLn2High), x));
  Vec series = splat(1.0f / 720);
  UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fused(series, rest, splat(term));
  }
  return Vec(Words(series) + (Words(shifted) << 23));
}

// Zero below -80, which keeps subnormals, and the processor's slow path for them, out of later products.
INLINE Vec exponential(Vec x) { return x > -80.0f ? bounded_exponential(smaller(x, splat(88.0f))) : Vec{}; }

// Likewise for a score less its peak, but a NaN stays one.
INLINE Vec softmax_weight(Vec x) { return x < -80.0f ? Vec{} : bounded_exponential(x); }

// For positive, normal `x`.
INLINE Vec logarithm(Vec x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  Ints exponent = (Ints(x) - kRootHalf) >> 23;
  Vec mantissa = Vec(Words(x) - (Words(exponent) << 23)), whole = __builtin_convertvector(exponent, Vec);
  Vec ratio = (mantissa - 1.0f) / (mantissa + 1.0f), square = ratio * ratio, series = splat(2.0f / 9);
  UNROLL for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = fused(series, square, splat(term));
  return fused(whole, splat(kLn2High), fused(whole, splat(kLn2Low), series * ratio));
}
