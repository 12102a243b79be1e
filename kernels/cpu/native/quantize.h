// Floats to integer codes, a block at a time. `kernels/integer.py` defines it.
#pragma once
#include <utility>

#include "vectors.h"

constexpr float kLeastPeak = 0x1p-100f;
constexpr float kDominance = 5;  // a peak is an outlier if the magnitudes add up to less than this many of it

// With a NaN among the values it is NaN, so that the block's scale and products are.
INLINE float peak_of(const float* block, Index size) {
  Ints peak = Ints(splat(kLeastPeak));
  UNROLL for (Index i = 0; i < size; i += kLanes) peak = larger(Ints(magnitude(load(block + i))), peak);
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    peak = larger(__builtin_shuffle(peak, indices_from(0) ^ half), peak);
  }
  return Vec(peak)[0];
}

// A value's code is value * inverse * largest, rounded, and `scale` takes it back.
struct Scaling {
  float inverse, largest, scale;
};

// A row of weights has a scale for each block, and a row of activations for each span, which is what one dot product
// covers. No two spans of Euclidean length `kLongest`, rounded, have a dot product beyond int32.
struct Int16 {
  using Code = int16_t;
  static constexpr int kBlock = 256, kSpan = 128, kStep = 16, kMostOutliers = 4;
  static constexpr float kWeightUnit = 1, kLongest = 46320;

  static INLINE void rotate(float*) {}

  static INLINE float largest_code(const float* block, Index size, float inverse_peak) {
    float code = kLongest / __builtin_sqrtf(sum_over(size, [&](Index i) {
                   Vec value = load(block + i) * inverse_peak;
                   return value * value;
                 }));
    return code > 32767 ? 32767 : code;
  }
};

struct Int8 {
  using Code = int8_t;
  static constexpr int kBlock = 128, kSpan = kBlock, kStep = 64, kMostOutliers = 0;  // the rotation spreads them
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

template <class Scheme>
INLINE Scaling scaling_of(const float* block, Index size, float peak) {
  float inverse = 1 / peak, largest = Scheme::largest_code(block, size, inverse);
  return {inverse, largest, peak / largest};
}

template <class Scheme>
INLINE Scaling finest_scaling(const float* block, Index size) {
  return scaling_of<Scheme>(block, size, peak_of(block, size));
}

// int16 weights get the least power of two that suits each span. Most bfloat16 ones then have exact codes.
template <class Scheme>
INLINE Scaling weight_scaling(const float* block, Index size) {
  if constexpr (!std::is_same_v<Scheme, Int16>) return finest_scaling<Scheme>(block, size);
  float coarsest = 0;
  for (Index first = 0; first < size; first += Scheme::kSpan) {
    Scaling span = finest_scaling<Scheme>(block + first, std::min<Index>(Scheme::kSpan, size - first));
    if (span.scale != span.scale) return span;  // NaN
    coarsest = std::max(coarsest, span.scale);
  }
  float power = std::bit_cast<float>((std::bit_cast<uint32_t>(coarsest) + 0x7fffff) & 0x7f800000);
  return {1 / power, 1, power};
}

// `values(i)` gives elements i to i + kLanes, of `size`, a multiple of kStep.
template <class Scheme, class Values>
INLINE void fill_block(float* block, Index size, Values values) {
  UNROLL for (Index first = 0; first < size; first += Scheme::kStep) {
    UNROLL for (Index i = 0; i < Scheme::kStep; i += kLanes) store(block + first + i, values(first + i));
    Scheme::rotate(block + first);
  }
}

template <class Stored>
INLINE void write_codes(const float* block, Index size, Scaling scaling, Stored* codes) {
  UNROLL for (Index i = 0; i < size; i += kLanes) {
    // Adding this rounds to a whole number, which is then the float's low bits.
    Words rounded = Words(load(block + i) * scaling.inverse * scaling.largest + 0x1.8p23f);
    typedef Stored Codes __attribute__((vector_size(kLanes * sizeof(Stored))));
    // By way of int16, or GCC narrows one lane at a time.
    store(codes + i, __builtin_convertvector(__builtin_convertvector(rounded, Shorts), Codes));
  }
}

// `fit(block)` gives the scaling of the values. Returns the scale.
template <class Scheme, class Stored, class Values, class Fit>
INLINE float quantize_block(Index size, Stored* codes, Values values, Fit fit) {
  alignas(64) float block[Scheme::kBlock];
  fill_block<Scheme>(block, size, values);
  const Scaling scaling = fit(block);
  write_codes(block, size, scaling, codes);
  return scaling.scale;
}

template <class Scheme, class Stored, class Values>
INLINE float quantize_block(Index size, Stored* codes, Values values) {
  return quantize_block<Scheme>(size, codes, values, [=](float* block) { return finest_scaling<Scheme>(block, size); });
}

// Zeroes the block's outliers, each after `take(index, value)`, and gives the peak of what is left.
template <class Scheme, class Take>
INLINE float peak_without_outliers(float* block, Index size, Take take) {
  for (int taken = 0;; taken++) {
    const float peak = peak_of(block, size);
    const bool dominant = taken < Scheme::kMostOutliers && peak > kLeastPeak &&
                          sum_over(size, [&](Index i) { return magnitude(load(block + i)); }) < kDominance * peak;
    if (!dominant) [[likely]]
      return peak;
    Ints first = int32_t(size) + Ints{};
    for (Index i = size - kLanes; i >= 0; i -= kLanes) {
      first = magnitude(load(block + i)) == peak ? indices_from(i) : first;
    }
    UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
      Ints other = __builtin_shuffle(first, indices_from(0) ^ half);
      first = other < first ? other : first;
    }
    take(first[0], std::exchange(block[first[0]], 0));
  }
}
