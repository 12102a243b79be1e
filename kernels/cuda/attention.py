"""Rope with the cache write, and paged attention. A block holds [BLOCK_TOKENS, dim] keys, then values alike.

One compiled kernel attends in every phase. Each split of ATTENTION_SPLIT absolute positions is summed from nothing,
and the splits are folded in order: by the program that summed them, or by `merge_splits` if several programs did.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels.cuda import sizes
from lockstep.kernels.cuda.fp8 import to_fp8_code, widen
from lockstep.kernels.cuda.rowwise import BLOCK_TOKENS, find_blocks

SPLIT = tl.constexpr(sizes.ATTENTION_SPLIT)
# The maximum of no scores. Being finite, it makes keys that a row cannot see an exact no-op and not inf - inf.
NO_SCORE = tl.constexpr(-1e30)
SEARCH_BLOCK = tl.constexpr(256)


@triton.jit
def _slots(blocks, positions, kv_head, kv_heads, is_value):
    return ((blocks * kv_heads + kv_head) * 2 + is_value) * BLOCK_TOKENS + positions % BLOCK_TOKENS


# A row's alignment follows the shard count, and would otherwise choose the order of the norm's sum.
@triton.jit(do_not_specialize=["qkv", "qkv_stride", "table_stride", "query_heads", "kv_heads"])
def rope_and_store(
    qkv, rotary, qk_norm, cache, cache_scales, positions, sequences, block_tables, live,
    qkv_stride, table_stride, query_heads, kv_heads, eps,
    DIM: tl.constexpr, HALF_BLOCK: tl.constexpr, VECTORS: tl.constexpr, LIMIT: tl.constexpr, FP8_MANTISSA: tl.constexpr,
):  # fmt: skip
    """A program takes VECTORS heads in a row, whichever tokens they belong to."""
    HALF: tl.constexpr = DIM // 2
    vectors = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    tokens, heads = vectors // (query_heads + 2 * kv_heads), vectors % (query_heads + 2 * kv_heads)
    is_live, is_query, is_value = tokens < tl.load(live), heads < query_heads, heads >= query_heads + kv_heads
    columns = tl.arange(0, HALF_BLOCK)[None, :]
    mask = is_live & (columns < HALF)

    qkv += tokens.to(tl.int64) * qkv_stride + heads * DIM + columns
    low = tl.load(qkv, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(qkv + HALF, mask=mask, other=0.0).to(tl.float32)
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        qk_norm += tl.where(is_query, 0, DIM) + columns
        low = tl.where(is_value, low, low * scale * tl.load(qk_norm, mask=mask, other=0.0))
        high = tl.where(is_value, high, high * scale * tl.load(qk_norm + HALF, mask=mask, other=0.0))
    position = tl.load(positions + tokens, mask=is_live, other=0)
    rotary += position.to(tl.int64) * DIM + columns
    cos, sin = (
        tl.load(rotary, mask=mask & ~is_value, other=1.0),
        tl.load(rotary + HALF, mask=mask & ~is_value, other=0.0),
    )
    low, high = tl.where(is_value, low, low * cos - high * sin), tl.where(is_value, high, high * cos + low * sin)

    tl.debug_barrier()  # the threads that store an element need not be those that loaded it
    tl.store(qkv, low, mask=mask & is_query)
    tl.store(qkv + HALF, high, mask=mask & is_query)

    stored = is_live & ~is_query
    blocks = find_blocks(
        block_tables, table_stride, tl.load(sequences + tokens, mask=stored, other=0), position, stored
    )
    slots = _slots(blocks, position, (heads - query_heads) % kv_heads, kv_heads, is_value.to(tl.int32))
    if cache_scales is not None:
        # 16-bit values often land exactly between two codes, where the default, approximate division would choose.
        scale = tl.div_rn(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1, keep_dims=True), LIMIT)
        tl.store(cache_scales + slots, scale, mask=stored)
        divisor = tl.broadcast_to(tl.where(scale > 0, scale, 1.0), low.shape)
        low, high = tl.div_rn(low, divisor), tl.div_rn(high, divisor)
    low, high = tl.clamp(low, -LIMIT, LIMIT), tl.clamp(high, -LIMIT, LIMIT)
    if cache_scales is not None:
        low, high = to_fp8_code(low, FP8_MANTISSA), to_fp8_code(high, FP8_MANTISSA)
    cache += slots * DIM + columns
    tl.store(cache, low, mask=mask & stored)
    tl.store(cache + HALF, high, mask=mask & stored)


@triton.jit
def _read_cache(cache, cache_scales, slots, mask, dtype: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr):
    """Masked slots read as zeros, whatever they hold."""
    columns = tl.arange(0, DIM_BLOCK)[None, :]
    values = tl.load(cache + slots[:, None] * DIM + columns, mask=mask[:, None] & (columns < DIM), other=0.0)
    if cache_scales is not None:
        values = widen(values) * tl.load(cache_scales + slots, mask=mask, other=0.0)[:, None]
    return values.to(dtype)


@triton.jit
def _fold(best, mass, total, split_best, split_mass, split_total):
    new_best = tl.maximum(best, split_best)
    old, new = tl.exp2(best - new_best), tl.exp2(split_best - new_best)
    return new_best, mass * old + split_mass * new, total * old[:, None] + split_total * new[:, None]


@triton.jit
def _find_sequence(query_starts, num_sequences, tile, TILE_TOKENS: tl.constexpr):
    """Sequence s owns the tiles from `query_starts[s] // TILE_TOKENS + s` on: enough, and at most one too many."""
    count = 0
    for start in range(0, num_sequences, SEARCH_BLOCK):
        sequences = start + tl.arange(0, SEARCH_BLOCK)
        mask = sequences < num_sequences
        first_tiles = tl.load(query_starts + sequences, mask=mask, other=0) // TILE_TOKENS + sequences
        count += tl.sum((mask & (first_tiles <= tile)).to(tl.int32), 0)
    return count - 1


@triton.jit(
    do_not_specialize=[
        "table_stride", "query_heads", "kv_heads", "offset", "window",
        "tiles", "spread_tiles", "spread_tokens", "lanes", "max_splits",
    ]
)  # fmt: skip
def attend(
    q, cache, cache_scales, out, sums, stats, positions, query_starts, block_tables, num_sequences,
    q_stride, out_stride, table_stride, query_heads, kv_heads, offset, window, score_scale,
    tiles, spread_tiles, spread_tokens, lanes, max_splits,
    GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """A tile's rows are one KV head's group of query heads, for a few consecutive tokens of one sequence.

    Every tile has a program. The first `spread_tiles` have `lanes` programs, which take turns at the splits.
    """
    TILE_TOKENS: tl.constexpr = TILE_ROWS // GROUP
    kv_head, tile, lane = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads, 0
    if tile >= tiles:
        lane = 1 + (tile - tiles) // spread_tiles
        tile = (tile - tiles) % spread_tiles
    sequence = _find_sequence(query_starts, tl.load(num_sequences), tile, TILE_TOKENS)
    if sequence < 0:
        return
    sequence_start, sequence_stop = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    first_token = sequence_start + (tile - sequence_start // TILE_TOKENS - sequence) * TILE_TOKENS
    num_tokens = tl.minimum(sequence_stop - first_token, TILE_TOKENS)
    spread = sequence_stop <= spread_tokens
    if (num_tokens <= 0) | ((lane > 0) & ~spread):
        return
    first_position = tl.load(positions + first_token)
    start, stop = tl.maximum(first_position - window + 1, 0), first_position + num_tokens
    if (start // SPLIT + lane) * SPLIT >= stop:
        return

    rows, columns = tl.arange(0, TILE_ROWS), tl.arange(0, DIM_BLOCK)[None, :]
    tokens, heads = (first_token + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP - offset
    row_positions = first_position + rows // GROUP
    row_mask = (rows // GROUP < num_tokens) & (heads >= 0) & (heads < query_heads)
    mask = row_mask[:, None] & (columns < DIM)
    dtype = q.dtype.element_ty
    queries = tl.load(q + (tokens * q_stride + heads * DIM)[:, None] + columns, mask=mask, other=0.0)

    best, mass = tl.full((TILE_ROWS,), NO_SCORE, tl.float32), tl.zeros((TILE_ROWS,), tl.float32)
    total = tl.zeros((TILE_ROWS, DIM_BLOCK), tl.float32)
    for split in range(start // SPLIT + lane, tl.cdiv(stop, SPLIT), tl.where(spread, lanes, 1)):
        split_best, split_mass = tl.full((TILE_ROWS,), NO_SCORE, tl.float32), tl.zeros((TILE_ROWS,), tl.float32)
        split_total = tl.zeros((TILE_ROWS, DIM_BLOCK), tl.float32)
        split_start = tl.maximum(split * SPLIT, start // TILE_KEYS * TILE_KEYS)
        for first_key in range(split_start, tl.minimum(split * SPLIT + SPLIT, stop), TILE_KEYS):
            key_positions = first_key + tl.arange(0, TILE_KEYS)
            written = (key_positions >= start) & (key_positions < stop)
            blocks = find_blocks(block_tables, table_stride, sequence, key_positions, written)
            slots = _slots(blocks, key_positions, kv_head, kv_heads, 0)
            keys = _read_cache(cache, cache_scales, slots, written, dtype, DIM, DIM_BLOCK)
            values = _read_cache(cache, cache_scales, slots + BLOCK_TOKENS, written, dtype, DIM, DIM_BLOCK)

            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * score_scale
            age = row_positions[:, None] - key_positions[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
            new_best = tl.maximum(split_best, tl.max(scores, 1))
            decay, weights = tl.exp2(split_best - new_best), tl.exp2(scores - new_best[:, None])
            split_best, split_mass = new_best, split_mass * decay + tl.sum(weights, 1)
            split_total = tl.dot(weights.to(dtype), values, split_total * decay[:, None], "ieee")
        if spread:
            parts = (tokens * query_heads + heads) * max_splits + split
            tl.store(stats + parts * 2, split_best, mask=row_mask)
            tl.store(stats + parts * 2 + 1, split_mass, mask=row_mask)
            tl.store(sums + parts[:, None] * DIM + columns, split_total, mask=mask)
        else:
            best, mass, total = _fold(best, mass, total, split_best, split_mass, split_total)
    if not spread:
        tl.store(out + (tokens * out_stride + heads * DIM)[:, None] + columns, total / mass[:, None], mask=mask)


@triton.jit(do_not_specialize=["query_heads", "window", "spread_tokens", "max_splits"])
def merge_splits(
    sums, stats, out, positions, sequences, query_starts, live, out_stride, query_heads, window, spread_tokens,
    max_splits, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    if token >= tl.load(live):
        return
    if tl.load(query_starts + tl.load(sequences + token) + 1) > spread_tokens:
        return
    position = tl.load(positions + token)
    heads, columns = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, DIM_BLOCK)[None, :]
    head_mask = heads < query_heads
    mask = head_mask[:, None] & (columns < DIM)
    best, mass = tl.full((HEADS,), NO_SCORE, tl.float32), tl.zeros((HEADS,), tl.float32)
    total = tl.zeros((HEADS, DIM_BLOCK), tl.float32)
    for split in tl.range(tl.maximum(position - window + 1, 0) // SPLIT, position // SPLIT + 1, loop_unroll_factor=4):
        parts = (token * query_heads + heads) * max_splits + split
        split_best = tl.load(stats + parts * 2, mask=head_mask, other=0.0)
        split_mass = tl.load(stats + parts * 2 + 1, mask=head_mask, other=1.0)
        split_total = tl.load(sums + parts[:, None] * DIM + columns, mask=mask, other=0.0)
        best, mass, total = _fold(best, mass, total, split_best, split_mass, split_total)
    tl.store(out + token * out_stride + heads[:, None] * DIM + columns, total / mass[:, None], mask=mask)
