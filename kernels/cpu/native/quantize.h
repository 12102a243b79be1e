// Floats to integer codes, a block at a time and alike for weights and activations. `kernels/integer.py` defines it.
#pragma once
#include <utility>

#include "vectors.h"

// With a NaN among the values it is NaN, so that the block's scale and products are.
INLINE float peak_of(const float* block, Index size) {
  constexpr int32_t kLeast = std::bit_cast<int32_t>(0x1p-100f);
  Ints peak = kLeast + Ints{};
  for (Index i = 0; i < size; i += kLanes) peak = larger(Ints(magnitude(load(block + i))), peak);
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    peak = larger(__builtin_shuffle(peak, indices_from(0) ^ half), peak);
  }
  return Vec(peak)[0];
}

// No two blocks of this Euclidean length, rounded, have a dot product beyond int32.
struct Int16 {
  using Code = int16_t;
  static constexpr int kBlock = 256, kStep = 16;
  static constexpr float kWeightUnit = 1;

  static INLINE void rotate(float*) {}

  static INLINE float largest_code(const float* block, Index size, float inverse_peak) {
    float code = 46320 / __builtin_sqrtf(sum_over(size, [&](Index i) {
                   Vec value = load(block + i) * inverse_peak;
                   return value * value;
                 }));
    return code > 32767 ? 32767 : code;
  }
};

struct Int8 {
  using Code = int8_t;
  static constexpr int kBlock = 128, kStep = 64;
  static constexpr float kWeightUnit = 1.0f / kStep;  // rotating both sides multiplies a product by kStep

  // The Walsh-Hadamard transform: neighbours first, and halves last.
  static INLINE void rotate(float* step) {
    constexpr int kVecs = kStep / kLanes;
    Vec x[kVecs];
    UNROLL for (int v = 0; v < kVecs; v++) {
      x[v] = load(step + v * kLanes);
      UNROLL for (int gap = 1; gap < kLanes; gap *= 2) {
        Words negated = Words((indices_from(0) & gap) != 0) << 31;
        x[v] = __builtin_shuffle(x[v], indices_from(0) ^ gap) + Vec(Words(x[v]) ^ negated);
      }
    }
    UNROLL for (int gap = 1; gap < kVecs; gap *= 2) {
      UNROLL for (int v = 0; v < kVecs; v++) {
        if (!(v & gap)) x[v + gap] = std::exchange(x[v], x[v] + x[v + gap]) - x[v + gap];
      }
    }
    UNROLL for (int v = 0; v < kVecs; v++) store(step + v * kLanes, x[v]);
  }

  static INLINE float largest_code(const float*, Index, float) { return 127; }
};

// `values(i)` gives elements i to i + kLanes, of `size`, a multiple of kStep. Returns the scale.
template <class Scheme, class Stored, class Values>
INLINE float quantize_block(Index size, Stored* codes, Values values) {
  alignas(64) float block[Scheme::kBlock];
  for (Index first = 0; first < size; first += Scheme::kStep) {
    UNROLL for (Index i = 0; i < Scheme::kStep; i += kLanes) store(block + first + i, values(first + i));
    Scheme::rotate(block + first);
  }
  float peak = peak_of(block, size), inverse = 1 / peak, largest = Scheme::largest_code(block, size, inverse);
  for (Index i = 0; i < size; i += kLanes) {
    // Adding this rounds to a whole number, which is then the float's low bits.
    Words rounded = Words(load(block + i) * inverse * largest + 0x1.8p23f);
    typedef Stored Codes __attribute__((vector_size(kLanes * sizeof(Stored))));
    store(codes + i, __builtin_convertvector(rounded, Codes));
  }
  return peak / largest;
}
