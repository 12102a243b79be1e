// Vector types of kLanes lanes. An instruction set's header includes this, then adds the primitives that the
// compiler's own vector operators lack. `dot_shorts` and `dot_bytes` add to each lane the products of its group of
// codes with the group at `x`. They wrap, and never saturate. Not every instruction set has the second.
#pragma once
#include <bit>
#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class T = Vec>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The bits of the nearest small float, ties to even. `x` must be within that type's range.
template <int Exponent, int Mantissa>
inline uint32_t narrow(float x) {
  constexpr uint32_t bias = (1 << (Exponent - 1)) - 1, dropped = 23 - Mantissa;
  uint32_t bits = std::bit_cast<uint32_t>(x), sign = bits >> 31 << (Exponent + Mantissa);
  bits &= 0x7fffffff;
  if (bits < (128 - bias) << 23) {
    // Subnormal: adding a float whose last place is the small type's lets the hardware round.
    constexpr uint32_t anchor = (128 - bias + dropped) << 23;
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(bits) + std::bit_cast<float>(anchor)) - anchor);
  }
  bits += (1 << (dropped - 1)) - 1 + (bits >> dropped & 1);
  return sign | (bits - ((127 - bias) << 23)) >> dropped;
}
