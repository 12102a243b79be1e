"""The KV cache's conversions to and from fp8. sm_80 has no e4m3 type, so there it travels as uint8."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels.cuda.dequantize import e4m3_to_float16


@triton.jit
def widen(stored):
    """Exactly, from fp8 to float32."""
    if stored.dtype == tl.uint8:
        return e4m3_to_float16(stored.to(tl.uint16)).to(tl.float32)
    else:
        return stored.to(tl.float16).to(tl.float32)


@triton.jit
def to_fp8_code(value, MANTISSA_BITS: tl.constexpr):
    """Round a float32 that is within the type's range to nearest even, in the same way on every GPU."""
    DROPPED: tl.constexpr = 23 - MANTISSA_BITS
    BIAS: tl.constexpr = (1 << (6 - MANTISSA_BITS)) - 1
    # Adding this power of two leaves a subnormal's code in the low bits of the sum.
    SHIFT: tl.constexpr = 1 << (DROPPED + 1 - BIAS)

    magnitude = tl.abs(value)
    bits = magnitude.to(tl.int32, bitcast=True)
    rounded = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    normal = rounded - ((127 - BIAS) << MANTISSA_BITS)
    subnormal = (magnitude + SHIFT).to(tl.int32, bitcast=True) & 0x7F
    code = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal)
    return (code | tl.where(value < 0, 0x80, 0)).to(tl.uint8)


@triton.jit
def to_scaled_fp8(x, scale, LIMIT: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """16-bit values often land exactly between two codes, where the default, approximate division would choose."""
    divisor = tl.broadcast_to(tl.where(scale > 0, scale, 1.0), x.shape)
    return to_fp8_code(tl.clamp(tl.div_rn(x, divisor), -LIMIT, LIMIT), MANTISSA_BITS)
