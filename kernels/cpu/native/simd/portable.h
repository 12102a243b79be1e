#pragma once
#include <cstdint>

constexpr int kLanes = 4, kRegisters = 16;
#include "types.h"

inline Vec fused(Vec a, Vec b, Vec c) {
  for (int i = 0; i < kLanes; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

// Moved into a float's fields, a half is 2^112 too small, subnormals included.
inline Vec from_half(Shorts bits) {
  Words wide = __builtin_convertvector(bits, Words), magnitude = (wide & 0x7fff) << 13;
  Words special = Words(magnitude >= 0x0f800000) & 0x7f800000;
  return Vec(Words(Vec(magnitude) * 0x1p112f) | special | (wide & 0x8000) << 16);
}

using Bytes = int8_t __attribute__((vector_size(kLanes)));
INLINE Shorts bytes_to_shorts(const void* p) { return __builtin_convertvector(load<Bytes>(p), Shorts); }
INLINE Ints bytes_to_ints(const void* p) { return __builtin_convertvector(load<Bytes>(p), Ints); }
INLINE Ints shorts_to_ints(const void* p) { return Ints(__builtin_convertvector(load<Shorts>(p), Words) << 16) >> 16; }

inline Ints look_up(const uint8_t* table, Ints bytes) {
  using Table = uint8_t __attribute__((vector_size(16)));
  return Ints(__builtin_shuffle(load<Table>(table), Table(bytes)));
}

constexpr int kShortGroup = 1;
using ShortGroups = int16_t __attribute__((vector_size(2 * kLanes)));
INLINE ShortGroups bytes_to_groups(const void* p) { return ShortGroups(bytes_to_shorts(p)); }
INLINE Ints dot_shorts(Ints sums, ShortGroups w, const int16_t* x) {
  return Ints(Words(sums) + Words(__builtin_convertvector(w, Ints) * int32_t(*x)));
}
