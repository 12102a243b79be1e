"""Rope with the cache write, and paged attention. A block holds [BLOCK_TOKENS, dim] keys, then values alike.

One compiled kernel attends in every phase. Each split of ATTENTION_SPLIT absolute positions is summed from nothing,
and the splits are folded in order: by the program that summed them, or else by the last of several to finish.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels.cuda import sizes
from lockstep.kernels.cuda.activations import soft_cap
from lockstep.kernels.cuda.fp8 import to_scaled_fp8, widen
from lockstep.kernels.cuda.overlap import is_last_of, release_successor, wait_for_predecessor
from lockstep.kernels.cuda.rowwise import BLOCK_TOKENS, find_blocks

SPLIT = tl.constexpr(sizes.ATTENTION_SPLIT)
# The maximum of no scores. Being finite, it makes keys that a row cannot see an exact no-op and not inf - inf.
NO_SCORE = tl.constexpr(-1e30)
SPREAD_TOKENS = tl.constexpr(sizes.SPREAD_TOKENS)
MERGE_ROWS = tl.constexpr(8)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _within(low, high, LIMIT: tl.constexpr):
    """Whether each row is within the limit, which a NaN is not."""
    return tl.min(((tl.abs(low) <= LIMIT) & (tl.abs(high) <= LIMIT)).to(tl.int32), 1, keep_dims=True) > 0


@triton.jit
def head_slots(blocks, positions, kv_head, kv_heads, is_value):
    return blocks * (kv_heads * 2 * BLOCK_TOKENS) + ((kv_head * 2 + is_value) * BLOCK_TOKENS + positions % BLOCK_TOKENS)


@triton.jit
def find_angles(rotary, position, shifts, of_pairs, tokens, pairs, mask, TURNED: tl.constexpr, AXES: tl.constexpr):
    """Where each token's cosine for each pair is. Its sine is TURNED further on."""
    if shifts is not None:
        axes = tl.load(of_pairs + pairs, mask=pairs < TURNED, other=0)
        position = position + tl.load(shifts + tokens * AXES + axes, mask=mask, other=0)
    return rotary + (position.to(tl.int64) * (2 * TURNED) + pairs)


# A row's alignment follows the shard count, and would otherwise choose the order of the norm's sum.
@triton.jit(do_not_specialize=["qkv", "qkv_stride", "query_heads", "kv_heads", "shifts"])
def rope_and_store(
    qkv, rotary, qk_norm, cache, cache_scales, positions, sequences, block_tables, table_starts, live,
    qkv_stride, query_heads, kv_heads, eps, shifts, of_pairs, AXES: tl.constexpr,
    DIM: tl.constexpr, HALF_BLOCK: tl.constexpr, VECTORS: tl.constexpr, LIMIT: tl.constexpr, FP8_MANTISSA: tl.constexpr,
    TURNED: tl.constexpr, INTERLEAVED: tl.constexpr, STORE: tl.constexpr, RANGE: tl.constexpr,
):  # fmt: skip
    """A program takes VECTORS heads in a row, of whichever tokens. Rope turns a head's first TURNED pairs.

    LIMIT is the largest number of the cache's type, and RANGE the largest that attention can read back.
    """
    HALF: tl.constexpr = DIM // 2
    release_successor()
    vectors = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    tokens, heads = vectors // (query_heads + 2 * kv_heads), vectors % (query_heads + 2 * kv_heads)
    is_live, is_query, is_value = tokens < tl.load(live), heads < query_heads, heads >= query_heads + kv_heads
    columns = tl.arange(0, HALF_BLOCK)[None, :]
    mask = is_live & (columns < HALF)
    lows, gap = columns, HALF  # where each pair's first dimension is, and how far on its second
    if INTERLEAVED:
        lows, gap = 2 * columns, 1
    elif TURNED < HALF:
        lows, gap = (
            tl.where(columns < TURNED, columns, columns + TURNED),
            tl.where(columns < TURNED, TURNED, HALF - TURNED),
        )

    position, stored = tl.load(positions + tokens, mask=is_live, other=0), is_live & ~is_query
    owners = tl.load(sequences + tokens, mask=stored, other=0)
    blocks = find_blocks(block_tables, table_starts, owners, position, stored)

    wait_for_predecessor()
    qkv += tokens.to(tl.int64) * qkv_stride + heads * DIM + lows
    low = tl.load(qkv, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(qkv + gap, mask=mask, other=0.0).to(tl.float32)
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        qk_norm += tl.where(is_query, 0, DIM) + lows
        low = tl.where(is_value, low, low * scale * tl.load(qk_norm, mask=mask, other=0.0))
        high = tl.where(is_value, high, high * scale * tl.load(qk_norm + gap, mask=mask, other=0.0))
    if rotary is not None:
        rotary = find_angles(rotary, position, shifts, of_pairs, tokens, columns, mask, TURNED, AXES)
        turns = mask & ~is_value
        if TURNED < HALF:
            turns &= columns < TURNED
        cos, sin = tl.load(rotary, mask=turns, other=1.0), tl.load(rotary + TURNED, mask=turns, other=0.0)
        low, high = tl.where(is_value, low, low * cos - high * sin), tl.where(is_value, high, high * cos + low * sin)

    tl.debug_barrier()  # the threads that store an element need not be those that loaded it
    tl.store(qkv, low, mask=mask & is_query)
    tl.store(qkv + gap, high, mask=mask & is_query)
    if not STORE:
        return

    slots = head_slots(blocks, position, (heads - query_heads) % kv_heads, kv_heads, is_value.to(tl.int32))
    # A key also answers for its value, which another program may hold.
    is_key, values = mask & stored & ~is_value, qkv + kv_heads * DIM
    value_low, value_high = tl.load(values, mask=is_key, other=0.0), tl.load(values + gap, mask=is_key, other=0.0)
    fits = _within(low, high, RANGE) & _within(value_low.to(tl.float32), value_high.to(tl.float32), RANGE)
    low, high = tl.where(fits, low, 0.0), tl.where(fits, high, 0.0)
    sound = fits | is_value
    if cache_scales is not None:
        scale = tl.div_rn(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1, keep_dims=True), LIMIT)
        tl.store(cache_scales + slots, tl.where(sound, scale, float("nan")), mask=stored)
        low, high = to_scaled_fp8(low, scale, LIMIT, FP8_MANTISSA), to_scaled_fp8(high, scale, LIMIT, FP8_MANTISSA)
    else:
        low = tl.where(sound, low, float("nan"))
    cache += slots * DIM + lows
    tl.store(cache, low, mask=mask & stored)
    tl.store(cache + gap, high, mask=mask & stored)


@triton.jit
def read_cache(cache, cache_scales, slots, dtype: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr):
    columns = tl.arange(0, DIM_BLOCK)[None, :]
    values = tl.load(cache + slots.to(tl.int64)[:, None] * DIM + columns, mask=columns < DIM, other=0.0)
    if cache_scales is not None:
        values = widen(values) * tl.load(cache_scales + slots)[:, None]
    return values.to(dtype)


@triton.jit
def fold(best, mass, total, split_best, split_mass, split_total):
    new_best = tl.maximum(best, split_best)
    old, new = tl.exp2(best - new_best), tl.exp2(split_best - new_best)
    return new_best, mass * old + split_mass * new, total * old[:, None] + split_total * new[:, None]


@triton.jit
def _count_splits(first_position, tokens, window):
    """The first split that a run of tokens attends to, and how many it does."""
    first_split = tl.maximum(first_position - window + 1, 0) // SPLIT
    return first_split, (first_position + tokens - 1) // SPLIT - first_split + 1


@triton.jit
def _list_work(
    positions, query_starts, live, window, capacity, limit, SEQUENCES: tl.constexpr, TILE_TOKENS: tl.constexpr
):
    """Where each sequence's work items end, and where its partial sums do, of which a token has one for each split.

    A short run's splits are spread over programs, an item each, for as long as there is room for the partial sums.
    """
    sequences = tl.arange(0, SEQUENCES)
    starts = tl.load(query_starts + sequences, mask=sequences < live, other=0)
    tokens = tl.load(query_starts + sequences + 1, mask=sequences < live, other=0) - starts
    first_positions = tl.load(positions + starts, mask=tokens > 0, other=0)
    if limit is not None:
        tokens = tl.maximum(tl.minimum(tokens, limit - first_positions), 0)
    _, splits = _count_splits(first_positions, tokens, window)
    partials = tl.where((splits > 1) & (tokens <= SPREAD_TOKENS), tokens * splits, 0)
    partial_ends = tl.cumsum(partials, 0)
    spread = (partials > 0) & (partial_ends <= capacity)
    return tl.cumsum(tl.cdiv(tokens, TILE_TOKENS) * tl.where(spread, splits, 1), 0), partial_ends


@triton.jit
def tile_rows(rows, tokens, first_head, query_heads, GROUP: tl.constexpr):
    """A tile's rows are one KV head's group of query heads, for a few tokens in a row. A rank may hold part of it."""
    heads = first_head + rows % GROUP
    return rows // GROUP, heads, (rows // GROUP < tokens) & (heads >= 0) & (heads < query_heads)


@triton.jit
def _sum_split(
    queries, row_positions, cache, cache_scales, table, kv_head, kv_heads, split, first_position, stop, window, scale,
    slopes, ahead, CAP: tl.constexpr, DIM: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """Online softmax from nothing: the best score, the mass beside it, and the weighted values."""
    ROWS: tl.constexpr = queries.shape[0]
    DIM_BLOCK: tl.constexpr = queries.shape[1]
    best, mass = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    start = tl.maximum(first_position - window + 1, 0)
    first = tl.maximum(split * SPLIT, start // TILE_KEYS * TILE_KEYS)
    for first_key in range(first, tl.minimum(split * SPLIT + SPLIT, stop), TILE_KEYS):
        key_positions = first_key + tl.arange(0, TILE_KEYS)
        # Other slots may hold NaN. Reading a written one in their place, with no weight, costs less than masking.
        written = tl.minimum(tl.maximum(key_positions, start), stop - 1).to(tl.uint32)
        slots = head_slots(tl.load(table + written // BLOCK_TOKENS), written, kv_head, kv_heads, 0)
        keys = read_cache(cache, cache_scales, slots, queries.dtype, DIM, DIM_BLOCK)
        scales = None if cache_scales is None else cache_scales + BLOCK_TOKENS
        values = read_cache(cache + BLOCK_TOKENS * DIM, scales, slots, queries.dtype, DIM, DIM_BLOCK)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if CAP is not None:
            scores = soft_cap(scores, CAP)
        if slopes is not None:
            scores -= slopes[:, None] * (row_positions[:, None] - key_positions[None, :]).to(tl.float32)
        if (first_key + TILE_KEYS - 1 > first_position) | (first_key < stop - window):
            age = row_positions[:, None] - key_positions[None, :]
            seen = age.to(tl.uint32) < window.to(tl.uint32)
            if ahead is not None:
                seen = (age >= -ahead[:, None]) & (age < window)
            scores = tl.where(seen, scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * scale)
        decay, weights = tl.exp2(best - new_best), tl.exp2(tl.fma(scores, scale, -new_best[:, None]))
        best, mass = new_best, mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(queries.dtype), values, total * decay[:, None], "ieee")
    return best, mass, total


@triton.jit
def _add_sinks(best, mass, sinks, heads, mask):
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + heads, mask=mask, other=0.0) * LOG2_E - best)
    return mass


@triton.jit
def merge_splits(
    sums, stats, out, out_stride, first_partial, splits, tokens, first_head, query_heads, sinks,
    GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """A few rows at a time, since a decode's tile is mostly empty."""
    columns = tl.arange(0, DIM_BLOCK)[None, :]
    for first_row in range(0, tokens * GROUP, MERGE_ROWS):
        places, heads, live = tile_rows(first_row + tl.arange(0, MERGE_ROWS), tokens, first_head, query_heads, GROUP)
        mask = live[:, None] & (columns < DIM)
        best, mass = tl.full((MERGE_ROWS,), NO_SCORE, tl.float32), tl.zeros((MERGE_ROWS,), tl.float32)
        total = tl.zeros((MERGE_ROWS, DIM_BLOCK), tl.float32)
        for split in tl.range(splits, loop_unroll_factor=4):
            partials = (first_partial + places * splits + split) * query_heads + heads
            split_best = tl.load(stats + partials * 2, mask=live, other=0.0, cache_modifier=".cg")
            split_mass = tl.load(stats + partials * 2 + 1, mask=live, other=1.0, cache_modifier=".cg")
            split_total = tl.load(sums + partials[:, None] * DIM + columns, mask=mask, other=0.0, cache_modifier=".cg")
            best, mass, total = fold(best, mass, total, split_best, split_mass, split_total)
        mass = _add_sinks(best, mass, sinks, heads, live)
        tl.store(out + (places * out_stride + heads * DIM)[:, None] + columns, total / mass[:, None], mask=mask)


@triton.jit(do_not_specialize=["query_heads", "kv_heads", "offset", "window", "capacity", "ahead", "limit"])
def attend(
    q, cache, cache_scales, out, sums, stats, tickets, positions, query_starts, block_tables, table_starts,
    num_sequences, q_stride, out_stride, query_heads, kv_heads, offset, window, scale, capacity, slopes, sinks, ahead,
    limit, CAP: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, SEQUENCES: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """The programs take turns at the step's work items: a tile and a KV head, with one of its splits or with all.

    `scale` takes a dot product to a power of two, and CAP is in a dot product's units. Rows at positions from `limit`
    on are left out.
    """
    TILE_TOKENS: tl.constexpr = TILE_ROWS // GROUP
    release_successor()
    live = tl.load(num_sequences)
    item_ends, partial_ends = _list_work(positions, query_starts, live, window, capacity, limit, SEQUENCES, TILE_TOKENS)
    program, programs, turns = tl.program_id(0), tl.num_programs(0), tl.max(item_ends, 0) * kv_heads
    for lap in tl.range(tl.cdiv(turns, programs), disable_licm=True):
        # Back and forth, since a prompt's tiles come longest first.
        turn = lap * programs + tl.where(lap % 2 == 0, program, programs - 1 - program)
        if turn < turns:
            item, kv_head = turn // kv_heads, turn % kv_heads
            earlier = item_ends <= item
            sequence = tl.sum(earlier.to(tl.int32), 0)
            item -= tl.max(tl.where(earlier, item_ends, 0), 0)
            first_partial = tl.max(tl.where(earlier, partial_ends, 0), 0)
            first_token = tl.load(query_starts + sequence)
            run, first_position = tl.load(query_starts + sequence + 1) - first_token, tl.load(positions + first_token)
            if limit is not None:
                run = tl.minimum(run, limit - first_position)
            first_split, splits = _count_splits(first_position, run, window)
            spread = (splits > 1) & (run <= SPREAD_TOKENS) & (first_partial + run * splits <= capacity)
            parts = tl.where(spread, splits, 1)

            skipped = (tl.cdiv(run, TILE_TOKENS) - 1 - item // parts) * TILE_TOKENS
            tokens, part, first_head = tl.minimum(run - skipped, TILE_TOKENS), item % parts, kv_head * GROUP - offset
            first_position += skipped
            first_partial += skipped * splits
            seen = tokens  # positions from the tile's first on
            if ahead is not None:
                seen += tl.load(ahead + first_token + skipped + tokens - 1)
            own_first, own_splits = _count_splits(first_position, seen, window)
            first_split, own_splits = tl.where(spread, first_split + part, own_first), tl.where(spread, 1, own_splits)
            tile_q = q + (first_token + skipped).to(tl.int64) * q_stride
            tile_out = out + (first_token + skipped).to(tl.int64) * out_stride

            places, heads, row_mask = tile_rows(tl.arange(0, TILE_ROWS), tokens, first_head, query_heads, GROUP)
            columns = tl.arange(0, DIM_BLOCK)[None, :]
            mask = row_mask[:, None] & (columns < DIM)
            table = block_tables + tl.load(table_starts + sequence)
            wait_for_predecessor()
            queries = tl.load(tile_q + (places * q_stride + heads * DIM)[:, None] + columns, mask=mask, other=0.0)
            row_slopes, row_ahead = None, None
            if ahead is not None:
                row_ahead = tl.load(ahead + first_token + skipped + places, mask=row_mask, other=0)
            if slopes is not None:
                row_slopes = tl.load(slopes + heads, mask=row_mask, other=0.0) * LOG2_E / scale
            best, mass = tl.full((TILE_ROWS,), NO_SCORE, tl.float32), tl.zeros((TILE_ROWS,), tl.float32)
            total = tl.zeros((TILE_ROWS, DIM_BLOCK), tl.float32)
            for split in range(first_split, first_split + own_splits):
                split_best, split_mass, split_total = _sum_split(
                    queries, first_position + places, cache, cache_scales, table,
                    kv_head, kv_heads, split, first_position, first_position + seen, window, scale,
                    row_slopes, row_ahead, CAP, DIM, TILE_KEYS,
                )  # fmt: skip
                # Folding into nothing is exact, so a spread item's sums stay its split's.
                best, mass, total = fold(best, mass, total, split_best, split_mass, split_total)

            if spread:
                partials = (first_partial + places * splits + part) * query_heads + heads
                tl.store(stats + partials * 2, best, mask=row_mask)
                tl.store(stats + partials * 2 + 1, mass, mask=row_mask)
                tl.store(sums + partials[:, None] * DIM + columns, total, mask=mask)
                if is_last_of(parts, tickets + first_partial * kv_heads + kv_head):
                    merge_splits(
                        sums, stats, tile_out, out_stride, first_partial, splits, tokens, first_head, query_heads,
                        sinks, GROUP, DIM, DIM_BLOCK,
                    )  # fmt: skip
            else:
                mass = _add_sinks(best, mass, sinks, heads, row_mask)
                targets = tile_out + (places * out_stride + heads * DIM)[:, None] + columns
                tl.store(targets, total / mass[:, None], mask=mask)
    if program == 0:  # it may have had no item
        wait_for_predecessor()
