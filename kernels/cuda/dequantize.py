"""Quantized weights become 16-bit floats before the dot, since 8-bit instructions round differently from tile to tile.

The conversions are exact, and use the integer units: a GPU's own conversion instructions are slower than its memory.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

# Each takes two words in $2, and gives their low bytes in $0 and their high bytes in $1. lop3's 0xea is a & b | c.
# Put in a bfloat16's place, an e4m3's bits mean 2**-120 of its value, subnormals included.
E4M3_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b32 bits, sign, factor, zero;
    mov.b32 factor, 0x7b807b80; mov.b32 zero, 0x80008000;
    shl.b32 bits, $2, 4; and.b32 bits, bits, 0x07f007f0; shl.b32 sign, $2, 8;
    lop3.b32 bits, sign, 0x80008000, bits, 0xea; fma.rn.bf16x2 sign, bits, factor, zero;
    shr.b32 bits, $2, 4; and.b32 bits, bits, 0x07f007f0;
    lop3.b32 bits, $2, 0x80008000, bits, 0xea; fma.rn.bf16x2 $1, bits, factor, zero; mov.b32 $0, sign;
}""")
# 128 plus the low seven bits, less 128 or, with the sign bit, 256.
INT8_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b32 high, low_bits, offset, one;
    mov.b32 one, 0x3f803f80; shr.b32 high, $2, 8;
    lop3.b32 low_bits, $2, 0x007f007f, 0x43004300, 0xea; lop3.b32 offset, $2, 0x00800080, 0xc300c300, 0xea;
    fma.rn.bf16x2 $0, low_bits, one, offset;
    lop3.b32 low_bits, high, 0x007f007f, 0x43004300, 0xea; lop3.b32 offset, high, 0x00800080, 0xc300c300, 0xea;
    fma.rn.bf16x2 $1, low_bits, one, offset;
}""")


@triton.jit
def unpack_pair(words, CODES: tl.constexpr, DTYPE: tl.constexpr):
    """The values of the uint16 words' low bytes, and of their high bytes. CODES is "int8" or "float8_e4m3fn"."""
    if tl.bfloat16 == DTYPE and cuda_capability_geq(8, 0):  # the interpreter runs no assembly
        ASSEMBLY: tl.constexpr = INT8_TO_BFLOAT16 if CODES == "int8" else E4M3_TO_BFLOAT16
        return tl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r", [words], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=2)
    elif CODES == "int8":
        return _int8_to_float16(words & 0xFF).to(DTYPE), _int8_to_float16(words >> 8).to(DTYPE)
    else:
        return e4m3_to_float16(words & 0xFF).to(DTYPE), e4m3_to_float16(words >> 8).to(DTYPE)


@triton.jit
def dequantize_nibbles(codes, scales, zeros, places, DTYPE: tl.constexpr):
    """`places` are those of each code's group, among the scales and zero points. Without the latter, codes are fp4."""
    if zeros is None:
        levels = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.float16, bitcast=True) * 32768.0
    else:
        zero = (tl.load(zeros + places).to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True)
        levels = (codes | 0x6400).to(tl.float16, bitcast=True) - zero
    if tl.float16 == DTYPE:
        return levels * tl.load(scales + places)
    else:
        return (levels.to(tl.float32) * tl.load(scales + places).to(tl.float32)).to(DTYPE)


@triton.jit
def _int8_to_float16(codes):
    """From 1,024 up, a float16 counts in ones."""
    return (codes ^ 0x6480).to(tl.float16, bitcast=True) - 1152.0


@triton.jit
def e4m3_to_float16(codes):
    """Put in a float16's place, the bits mean 2**-8 of their value, subnormals included."""
    return (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
