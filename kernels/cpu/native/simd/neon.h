#pragma once
#include <arm_neon.h>

#include <cstdint>

constexpr int kLanes = 4, kRegisters = 32;
#include "types.h"

INLINE Vec fused(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec from_half(Shorts bits) { return vcvt_f32_f16(float16x4_t(bits)); }
INLINE Shorts bytes_to_shorts(const void* p) { return Shorts(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p))))); }
INLINE Ints bytes_to_ints(const void* p) { return vmovl_s16(int16x4_t(bytes_to_shorts(p))); }
INLINE Ints shorts_to_ints(const void* p) { return vmovl_s16(load<int16x4_t>(p)); }

INLINE Ints look_up(const uint8_t* table, Ints bytes) { return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes))); }

constexpr int kShortGroup = 1;
using ShortGroups = int16x4_t;
INLINE ShortGroups bytes_to_groups(const void* p) { return ShortGroups(bytes_to_shorts(p)); }

// In assembly, since GCC takes an intrinsic's `x` through a general register.
INLINE Ints dot_shorts(Ints sums, ShortGroups w, const int16_t* x) {
  asm("smlal %0.4s, %1.4h, %2.h[0]" : "+w"(sums) : "w"(w), "x"(load<__fp16>(x)));
  return sums;
}

#if defined(__ARM_FEATURE_DOTPROD)
#define LOCKSTEP_BYTE_OFFSET 0
INLINE Ints dot_bytes(Ints sums, Ints w, const int8_t* x) {
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(w), "w"(load<float>(x)));
  return sums;
}
#endif
