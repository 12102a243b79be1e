#pragma once
#include <arm_neon.h>

#include <cstdint>

constexpr int kLanes = 4, kRegisters = 32;
#include "types.h"

INLINE Vec fused(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec from_half(Shorts bits) { return vcvt_f32_f16(float16x4_t(bits)); }
INLINE Shorts to_half(Vec x) { return Shorts(vcvt_f16_f32(x)); }
INLINE Shorts bytes_to_shorts(const void* p) { return Shorts(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p))))); }
INLINE Ints bytes_to_ints(const void* p) { return vmovl_s16(int16x4_t(bytes_to_shorts(p))); }
