// x86's vector primitives as plain loops, at any width. With them the tile shapes, layouts and integer ranges of
// AVX-512 and VNNI run on a processor that has neither. The real instructions are tested only where the processor has
// them.
#pragma once
#include <algorithm>
#include <cstdint>

constexpr int kLanes = MODELLED_LANES, kRegisters = 2 * kLanes;
#include "../../../kernels/cpu/native/simd/types.h"

using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Unsigned = uint8_t __attribute__((vector_size(4 * kLanes)));
using ShortGroups = int16_t __attribute__((vector_size(4 * kLanes)));
constexpr int kShortGroup = 2;

template <class T, class Lane>
inline T lanes(Lane lane) {
  T result{};
  for (size_t i = 0; i < sizeof result / sizeof result[0]; i++) result[i] = lane(i);
  return result;
}

inline Vec fused(Vec a, Vec b, Vec c) {
  return lanes<Vec>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}
inline Vec from_half(Shorts bits) {
  return lanes<Vec>([&](int i) { return float(std::bit_cast<_Float16>(uint16_t(bits[i]))); });
}
inline Shorts bytes_to_shorts(const void* p) { return __builtin_convertvector(load<Bytes>(p), Shorts); }
inline Ints bytes_to_ints(const void* p) { return __builtin_convertvector(load<Bytes>(p), Ints); }
inline Ints shorts_to_ints(const void* p) { return Ints(__builtin_convertvector(load<Shorts>(p), Words) << 16) >> 16; }
inline ShortGroups bytes_to_groups(const void* p) {
  return lanes<ShortGroups>([&](int i) { return static_cast<const int8_t*>(p)[i]; });
}

// vpshufb
inline Ints look_up(const uint8_t* table, Ints bytes) {
  return Ints(lanes<Unsigned>([&](int i) { return Unsigned(bytes)[i] & 128 ? 0 : table[Unsigned(bytes)[i] & 15]; }));
}

// vpdpwssd, or vpmaddwd and vpaddd
inline Ints dot_shorts(Ints sums, ShortGroups w, const int16_t* x) {
  return lanes<Ints>([&](int i) { return uint32_t(sums[i]) + w[2 * i] * x[0] + w[2 * i + 1] * x[1]; });
}

inline int dot_pair(Ints w, int at, const int8_t* x) { return Unsigned(w)[at] * x[0] + Unsigned(w)[at + 1] * x[1]; }

#if MODELLED_VNNI
#define LOCKSTEP_BYTE_OFFSET 128
// vpdpbusd
inline Ints dot_bytes(Ints sums, Ints w, const int8_t* x) {
  return lanes<Ints>([&](int i) { return uint32_t(sums[i]) + dot_pair(w, 4 * i, x) + dot_pair(w, 4 * i + 2, x + 2); });
}
#else
// vpmaddubsw, which saturates, and vpaddw
inline Ints dot_byte_pairs(Ints sums, Ints w, const int8_t* x) {
  return Ints(lanes<ShortGroups>(
      [&](int i) { return ShortGroups(sums)[i] + std::clamp(dot_pair(w, 2 * i, x + i % 2 * 2), -32768, 32767); }));
}
inline Ints add_halves(Ints sums) {
  return lanes<Ints>([&](int i) { return ShortGroups(sums)[2 * i] + ShortGroups(sums)[2 * i + 1]; });
}
#endif
