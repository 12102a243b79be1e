// The activations of `layouts.Activation`, and the other curves that ops apply.
#pragma once
#include "vectors.h"

enum class Activation { None, Relu, Gelu, GeluTanh, QuickGelu, ReluSquared, SwiGlu, GeGlu, GeGluTanh, ClampedSwiGlu };

constexpr bool is_gated(Activation activation) { return activation >= Activation::SwiGlu; }

INLINE Vec times_sigmoid(Vec x, Vec of) { return x / (1.0f + exponential(-of)); }

INLINE Vec sigmoid(Vec x) { return times_sigmoid(splat(1.0f), x); }

// cap * tanh(x / cap). Near zero the quotient would cancel, so the series stands in.
INLINE Vec soft_cap(Vec x, float cap) {
  Vec ratio = x * (1.0f / cap), square = ratio * ratio, series = splat(62.0f / 2835);
  UNROLL for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = fused(series, square, splat(term));
  return square > 0.0625f ? cap - 2 * cap / (exponential(2.0f * ratio) + 1.0f) : x * series;
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7.
INLINE Vec gelu(Vec x) {
  Vec t = 1.0f / fused(magnitude(x), splat(0.2316419f), splat(1.0f)), series = splat(0.5307027145f);
  UNROLL for (float term : {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f}) {
    series = fused(series, t, splat(term));
  }
  Vec tail = series * t * exponential(-0.5f * x * x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

INLINE Vec gelu_tanh(Vec x) { return times_sigmoid(x, x * fused(x * x, splat(0.0713548163f), splat(1.5957691216f))); }

INLINE Vec quick_gelu(Vec x) { return times_sigmoid(x, x * 1.702f); }

INLINE Vec clamped_swiglu(Vec gate, Vec up) {
  constexpr float kLimit = 7;
  gate = smaller(splat(kLimit), gate);  // in this order, a NaN stays one
  return quick_gelu(gate) * (clamped(up, kLimit) + 1.0f);
}

// Only a gated activation reads `up`.
INLINE Vec activate(Activation activation, Vec x, Vec up) {
  switch (activation) {
    case Activation::None:
      break;
    case Activation::Relu:
      return larger(Vec{}, x);
    case Activation::Gelu:
      return gelu(x);
    case Activation::GeluTanh:
      return gelu_tanh(x);
    case Activation::QuickGelu:
      return quick_gelu(x);
    case Activation::ReluSquared:
      return larger(Vec{}, x) * larger(Vec{}, x);
    case Activation::SwiGlu:
      return times_sigmoid(x, x) * up;
    case Activation::GeGlu:
      return gelu(x) * up;
    case Activation::GeGluTanh:
      return gelu_tanh(x) * up;
    case Activation::ClampedSwiGlu:
      return clamped_swiglu(x, up);
  }
  return x;
}
