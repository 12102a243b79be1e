"""Conversions to and from fp8. sm_80 has no e4m3 type, so there it travels as uint8."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl


@triton.jit
def widen(stored):
    """Exactly, from any stored type to float32."""
    if stored.dtype == tl.uint8:
        # Put in a float16's place, the bits mean 2**-8 of their value, subnormals included.
        code = stored.to(tl.uint16)
        half = ((code & 0x80) << 8) | ((code & 0x7F) << 7)
        return half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif stored.dtype.is_fp8():
        return stored.to(tl.float16).to(tl.float32)
    else:
        return stored.to(tl.float32)


@triton.jit
def to_fp8_code(value, MANTISSA_BITS: tl.constexpr):
    """Round a float32 that is within the type's range to nearest even, in the same way on every card."""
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
