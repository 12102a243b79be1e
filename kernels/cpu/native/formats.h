// The types that weights and the KV cache are stored in. `widen` gives a vector of values over `kUnit`: folding that
// power of two into a scale is exact, and saves a multiplication in the inner loops.
#pragma once
#include "vectors.h"

struct F32 {
  using Stored = float;
  static constexpr float kUnit = 1;
  static INLINE Vec widen(const Stored* from) { return load(from); }
  static INLINE void shrink(Stored* to, Vec x) { store(to, x); }
};

struct F16 {
  using Stored = uint16_t;
  static constexpr float kUnit = 1;
  static INLINE Vec widen(const Stored* from) { return from_half(load<Shorts>(from)); }
};

struct Bf16 {
  using Stored = uint16_t;
  static constexpr float kUnit = 1;
  static INLINE Vec widen(const Stored* from) { return Vec(__builtin_convertvector(load<Shorts>(from), Words) << 16); }
};

struct I16 {
  using Stored = int16_t;
  static constexpr float kUnit = 1, kLargest = 32767;
  static INLINE Vec widen(const Stored* from) { return __builtin_convertvector(shorts_to_ints(from), Vec); }
  static INLINE void shrink(Stored* to, Vec x) {
    store(to, __builtin_convertvector(__builtin_convertvector(nearest_whole(x), Ints), Shorts));
  }
};

struct E4m3 {
  using Stored = uint8_t;
  static constexpr float kUnit = 256, kLargest = 448;
  static INLINE Vec widen(const Stored* from) { return from_half(bytes_to_shorts(from) << 7 & 0xbfff); }
  static INLINE void shrink(Stored* to, Vec x) {
    for (int i = 0; i < kLanes; i++) to[i] = narrow<4, 3>(x[i]);
  }
};

struct E5m2 {
  using Stored = uint8_t;
  static constexpr float kUnit = 1, kLargest = 57344;
  static INLINE Vec widen(const Stored* from) { return from_half(bytes_to_shorts(from) << 8); }
  static INLINE void shrink(Stored* to, Vec x) {
    for (int i = 0; i < kLanes; i++) to[i] = narrow<5, 2>(x[i]);
  }
};

struct I8 {
  using Stored = uint8_t;
  static INLINE Vec widen(const Stored* from) { return __builtin_convertvector(bytes_to_ints(from), Vec); }
};
