"""Quantized weights become 16-bit floats before the dot, since 8-bit instructions round differently from tile to tile.

The conversions are exact, and use the integer units: a GPU's own conversion instructions are slower than its memory.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from lockstep.kernels.cuda import sizes

WORD_SPAN = tl.constexpr(sizes.WORD_SPAN)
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


@triton.constexpr_function
def _nibble_assembly(place, fp4, bfloat16):
    """The nibble at that place of two words, put where a 16-bit float holds it exactly."""
    if fp4:
        shift = 6 if bfloat16 else 9
        body = f"shl.b32 sign, n, 12; shl.b32 n, n, {shift}; and.b32 n, n, {0x70007 << shift};"
        body += " lop3.b32 $0, sign, 0x80008000, n, 0xea;"
    else:  # under these exponents, the types count in ones
        body = f"lop3.b32 $0, n, 0x000f000f, {0x43004300 if bfloat16 else 0x64006400}, 0xea;"
    return f"{{ .reg .b32 n, sign; shr.b32 n, $1, {4 * place}; {body} }}"


@triton.constexpr_function
def _scaling_assembly(fp4, bfloat16):
    """From those bits, their offsets and their scales, to two values. Only the last step rounds."""
    kind, one, largest = ("bf16x2", 0x3F80, 0x7F00) if bfloat16 else ("f16x2", 0x3C00, 0x7800)
    return f"""{{
        .reg .b32 factor, zero, level;
        mov.b32 factor, {0x10001 * (largest if fp4 else one)}; mov.b32 zero, 0x80008000;
        fma.rn.{kind} level, $1, factor, $2; fma.rn.{kind} $0, level, $3, zero;
    }}"""


@triton.jit
def _by_pairs(ASSEMBLY: tl.constexpr, REGISTERS: tl.constexpr, arguments):
    return tl.inline_asm_elementwise(ASSEMBLY, REGISTERS, arguments, tl.uint16, is_pure=True, pack=2)


@triton.jit
def in_order(parts):
    """One tile of the codes that were in the same place of each word, given as a tuple of two tiles or of four."""
    ROWS: tl.constexpr = parts[0].shape[0]
    DEPTH: tl.constexpr = parts[0].shape[1] * len(parts)
    if len(parts) == 2:
        joined = tl.join(parts[0], parts[1])
    else:
        joined = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
    spans = joined.reshape(ROWS, DEPTH // WORD_SPAN, WORD_SPAN // len(parts), len(parts))
    return spans.permute(0, 1, 3, 2).reshape(ROWS, DEPTH)


@triton.jit
def stretch(factors, DEPTH: tl.constexpr):
    """Each column, repeated for the inputs that share it."""
    ROWS: tl.constexpr = factors.shape[0]
    COUNT: tl.constexpr = factors.shape[1]
    return factors[:, :, None].broadcast_to(ROWS, COUNT, DEPTH // COUNT).reshape(ROWS, DEPTH)


@triton.jit
def dequantize_bytes(words, CODES: tl.constexpr, DTYPE: tl.constexpr):
    """CODES is "int8" or "float8_e4m3fn"."""
    if tl.bfloat16 == DTYPE and cuda_capability_geq(8, 0):  # the interpreter runs no assembly
        ASSEMBLY: tl.constexpr = INT8_TO_BFLOAT16 if CODES == "int8" else E4M3_TO_BFLOAT16
        pair = tl.inline_asm_elementwise(ASSEMBLY, "=r,=r,r", [words], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=2)
    elif CODES == "int8":
        pair = _int8_to_float16(words & 0xFF), _int8_to_float16(words >> 8)
    else:
        pair = e4m3_to_float16(words & 0xFF), e4m3_to_float16(words >> 8)
    return in_order(pair).to(DTYPE)


@triton.jit
def dequantize_nibbles(words, groups, CODES: tl.constexpr, DTYPE: tl.constexpr):
    """CODES is "int4" or "fp4". `groups` are the words of `packing.py`."""
    FP4: tl.constexpr = CODES == "fp4"
    BFLOAT16: tl.constexpr = tl.bfloat16 == DTYPE
    HALF: tl.constexpr = tl.bfloat16 if BFLOAT16 else tl.float16
    DEPTH: tl.constexpr = 4 * words.shape[1]
    scales, offsets = stretch(groups.to(tl.uint16), DEPTH), stretch((groups >> 16).to(tl.uint16), DEPTH)
    if tl.float32 != DTYPE and cuda_capability_geq(8, 0):
        parts = ()  # type: tuple
        for place in tl.static_range(4):
            parts = parts + (_by_pairs(_nibble_assembly(place, FP4, BFLOAT16), "=r,r", (words,)),)  # noqa: RUF005
        values = _by_pairs(_scaling_assembly(FP4, BFLOAT16), "=r,r,r,r", (in_order(parts), offsets, scales))
        return values.to(HALF, bitcast=True)
    else:
        codes = in_order((words & 15, words >> 4 & 15, words >> 8 & 15, words >> 12))
        if FP4:
            levels = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.float16, bitcast=True).to(tl.float32) * 32768.0
        else:
            levels = (codes + (128 if BFLOAT16 else 1024)).to(tl.float32)
            levels += offsets.to(HALF, bitcast=True).to(tl.float32)
        return (levels * scales.to(HALF, bitcast=True).to(tl.float32)).to(DTYPE)


@triton.jit
def _int8_to_float16(codes):
    """From 1,024 up, a float16 counts in ones."""
    return (codes ^ 0x6480).to(tl.float16, bitcast=True) - 1152.0


@triton.jit
def e4m3_to_float16(codes):
    """Put in a float16's place, the bits mean 2**-8 of their value, subnormals included."""
    return (((codes & 0x80) << 8) | ((codes & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
