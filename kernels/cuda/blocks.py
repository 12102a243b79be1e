"""GGML's block types, from the words of `block_packing.py` to floats.

A weight is computed in float32, exactly as its type defines it, and rounded once. Codes become floats in the integer
units, and no load is of less than 32 bits, so Triton fetches all of them ahead of the dot.

Only loads and constants may lead to the values. With an `arange` among their operands, Triton would not compute them
in the registers that the dot reads: they would pass through shared memory, at four times the instructions.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from lockstep.kernels.cuda import sizes
from lockstep.kernels.cuda.overlap import wait_for_inputs

WORD_SPAN = tl.constexpr(sizes.WORD_SPAN)


@triton.jit
def embed(
    words, high_bits, scales, token_ids, out, live, words_stride, out_stride, width, all_rows,
    LAYOUT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    wait_for_inputs()
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    if row < tl.load(live):
        rows = tl.load(token_ids + row + tl.arange(0, 1))
        places = start // (32 // LAYOUT.bits) + tl.arange(0, BLOCK * LAYOUT.bits // 32)[None, :]
        own = tl.load(words + rows.to(tl.int64)[:, None] * words_stride + places, mask=places < words_stride, other=0)
        values = dequantize_blocks(own, high_bits, scales, rows, all_rows, start, width, LAYOUT)
        columns = start + tl.arange(0, BLOCK)[None, :]
        tl.store(out + row * out_stride + columns, values, mask=columns < width)


@triton.jit
def dequantize_blocks(words, high_bits, scales, rows, all_rows, start, inputs, LAYOUT: tl.constexpr):
    """float32 [rows, depth], from those rows' words for the inputs from `start` on. Past the end, scales repeat."""
    ROWS: tl.constexpr = words.shape[0]
    PLACES: tl.constexpr = 32 // LAYOUT.bits
    COUNT: tl.constexpr = WORD_SPAN // PLACES
    SPANS: tl.constexpr = words.shape[1] // COUNT
    spans = tl.minimum(tl.arange(0, SPANS) + start // WORD_SPAN, (inputs - 1) // WORD_SPAN)[None, :]
    words, high = words.reshape(ROWS, SPANS, COUNT), None
    if LAYOUT.high_bits:
        firsts = (spans.to(tl.int64) * all_rows + rows[:, None]) * COUNT
        high = tl.load(high_bits + firsts[:, :, None] + tl.arange(0, COUNT)[None, None, :]).to(tl.int32)
    first_words = spans // LAYOUT.spans * LAYOUT.scale_words
    own, shared = _scale_words(scales, rows, all_rows, first_words + spans % LAYOUT.spans), None
    if LAYOUT.scale_words > LAYOUT.spans:
        shared = _scale_words(scales, rows, all_rows, first_words + LAYOUT.spans)
    if LAYOUT.table:
        words = _look_up(words, LAYOUT.table), _look_up(words >> 16, LAYOUT.table)

    parts = ()  # type: tuple
    for place in tl.static_range(PLACES):
        if LAYOUT.table:
            levels = _level(words[place // 4], None, place % 4, 8, 0, 128)
        else:
            levels = _level(words, high, place, LAYOUT.bits, LAYOUT.high_bits, LAYOUT.zero)
        parts = parts + (_scale(levels, own, shared, place * COUNT // LAYOUT.group, LAYOUT),)  # noqa: RUF005
    return _concatenate(parts, 0, PLACES).reshape(ROWS, SPANS * WORD_SPAN)


@triton.jit
def _level(words, high, PLACE: tl.constexpr, BITS: tl.constexpr, HIGH_BITS: tl.constexpr, ZERO: tl.constexpr):
    """A code stays where it is in its half of the word, under an exponent that makes its lowest bit count in ones."""
    WITHIN: tl.constexpr = PLACE * BITS % 16
    bits = tl.full(words.shape, (150 - WITHIN) * 2**23, tl.int32)
    if HIGH_BITS:
        DISTANCE: tl.constexpr = WITHIN + BITS - PLACE * HIGH_BITS
        bits = _insert(high * 2**DISTANCE if DISTANCE >= 0 else high >> -DISTANCE, WITHIN + BITS, HIGH_BITS, bits)
    bits = _insert(words >> PLACE * BITS - WITHIN, WITHIN, BITS, bits)
    return bits.to(tl.float32, bitcast=True) - (2.0 ** (23 - WITHIN) + ZERO)


@triton.jit
def _insert(source, FIRST: tl.constexpr, COUNT: tl.constexpr, target):
    """That run of bits, where the target has zeros. Left to itself, the compiler takes two instructions."""
    mask = tl.full(source.shape, (2**COUNT - 1) * 2**FIRST, tl.int32)
    if cuda_capability_geq(8, 0):  # the interpreter runs no assembly
        arguments = source, mask, target
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", arguments, tl.int32, True, 1)
    else:
        return source & mask | target


@triton.jit
def _scale(levels, own, shared, GROUP: tl.constexpr, LAYOUT: tl.constexpr):
    """By one of a span's groups."""
    if LAYOUT.spans > 1:
        scale = _half(shared) * _level(own, None, GROUP, 8, 0, 128)
    elif LAYOUT.bfloat16:
        scale = (own >> 16 * GROUP << 16).to(tl.float32, bitcast=True)
    else:
        scale = _half(own >> 16 * GROUP)
    if not LAYOUT.offsets:
        return levels * scale
    elif LAYOUT.spans > 1:
        return tl.fma(levels, scale, _half(shared >> 16) * _level(own, None, 2 + GROUP, 8, 0, 128))
    else:
        return tl.fma(levels, scale, _half(shared >> 16 * GROUP))


@triton.jit
def _concatenate(parts, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """Along the last of three dimensions."""
    if COUNT == 1:
        return parts[FIRST]
    else:
        pair = tl.join(_concatenate(parts, FIRST, COUNT // 2), _concatenate(parts, FIRST + COUNT // 2, COUNT // 2))
        return pair.permute(0, 1, 3, 2).reshape(pair.shape[0], pair.shape[1], 2 * pair.shape[2])


@triton.jit
def _look_up(codes, TABLE: tl.constexpr):
    """The four codes in a word's low half become a word of the table's bytes."""
    quarters = ()  # type: tuple
    for index in tl.static_range(4):
        quarters = quarters + (tl.full(codes.shape, TABLE >> 32 * index & 0xFFFFFFFF, tl.uint32),)  # noqa: RUF005
    early, late = _pick(quarters[0], quarters[1], codes & 0x7777), _pick(quarters[2], quarters[3], codes & 0x7777)
    return _pick(early, late, codes >> 1 & 0x4444 | 0x3210)


@triton.jit
def _pick(first, second, nibbles):
    """For each of four nibbles below 8, that byte of the two words."""
    if cuda_capability_geq(8, 0):
        arguments = first, second, nibbles
        return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.int32, True, 1)
    else:
        picked = tl.zeros_like(nibbles)
        for place in tl.static_range(4):
            nibble = nibbles >> 4 * place
            word = tl.where(nibble & 4 == 0, first, second).to(tl.int32)
            picked |= (word >> 8 * (nibble & 3) & 255) << 8 * place
        return picked


@triton.jit
def _scale_words(scales, rows, all_rows, indices):
    return tl.load(scales + rows[:, None] + indices.to(tl.int64) * all_rows)[:, :, None]


@triton.jit
def _half(words):
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
