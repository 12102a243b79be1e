"""The indexer, and attention to the groups that it selects.

A token's selected keys are summed in splits of SELECTED_SPLIT, which are folded in order as dense attention's are.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels.cuda.attention import NO_SCORE, fold, head_slots, merge_splits, read_cache, tile_rows
from lockstep.kernels.cuda.overlap import is_last_of, release_successor, wait_for_predecessor
from lockstep.kernels.cuda.rowwise import BLOCK_TOKENS

PAST_INFINITY = tl.constexpr(0x7F800001)  # as a float's bits


@triton.jit
def _find_slots(table, positions):
    return tl.load(table + positions // BLOCK_TOKENS) * BLOCK_TOKENS + positions % BLOCK_TOKENS


@triton.jit
def _norm_and_turn(
    source, target, gains, eps, rotary, position, shifts, of_pairs,
    HEADS: tl.constexpr, HEADS_BLOCK: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    heads, columns = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    within, turns, pairs = columns < DIM, columns < 2 * TURNED, columns % TURNED
    partners = tl.where(columns < TURNED, columns + TURNED, pairs)
    own = tl.load(source + heads * DIM + columns, mask=(heads < HEADS) & within, other=0.0).to(tl.float32)
    other = tl.load(source + heads * DIM + partners, mask=(heads < HEADS) & turns, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / DIM + eps)
    own *= scale * tl.load(gains + columns, mask=within, other=0.0)
    other *= scale * tl.load(gains + partners, mask=turns, other=0.0)
    if shifts is not None:
        position = position + tl.load(shifts + tl.load(of_pairs + pairs))
    rotary += position.to(tl.int64) * (2 * TURNED) + pairs
    cos, sin = tl.load(rotary, mask=turns, other=1.0), tl.load(rotary + TURNED, mask=turns, other=0.0)
    turned = own * cos + other * tl.where(columns < TURNED, -sin, sin)
    tl.debug_barrier()  # in place, another thread reads each element too
    tl.store(target + heads * DIM + columns, turned, mask=(heads < HEADS) & within)


# A row's alignment would otherwise choose the order of the norm's sum.
@triton.jit(do_not_specialize=["q", "pooled", "q_stride", "pooled_stride", "shifts"])
def rope_and_store_index(
    q, pooled, qk_norm, rotary, keys, first_shifts, positions, sequences, query_starts, block_tables, table_starts,
    live, q_stride, pooled_stride, eps, shifts, of_pairs, AXES: tl.constexpr, HEADS: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, TURNED: tl.constexpr, RATIO: tl.constexpr,
):  # fmt: skip
    """Two programs take a token: one its queries, and one its group."""
    release_successor()
    wait_for_predecessor()
    token = tl.program_id(0).to(tl.int64)
    if token < tl.load(live):
        position, sequence = tl.load(positions + token), tl.load(sequences + token)
        own_shifts = None if shifts is None else shifts + token * AXES
        if tl.program_id(1) == 0:
            row = q + token * q_stride
            _norm_and_turn(
                row, row, qk_norm, eps, rotary, position, own_shifts, of_pairs,
                HEADS, HEADS_BLOCK, DIM, DIM_BLOCK, TURNED,
            )  # fmt: skip
        else:
            group = (_find_slots(block_tables + tl.load(table_starts + sequence), position) // RATIO).to(tl.int64)
            group_shifts = None
            if shifts is not None:
                axes, kept = tl.arange(0, 4), first_shifts + group * AXES
                starts = (axes < AXES) & (position % RATIO == 0)
                tl.store(kept + axes, tl.load(own_shifts + axes, mask=starts), mask=starts)
                # What another program of this step keeps may not be there yet.
                in_step = token - (RATIO - 1) >= tl.load(query_starts + sequence)
                group_shifts = tl.where(in_step, own_shifts - (RATIO - 1) * AXES, kept)
            if position % RATIO == RATIO - 1:
                _norm_and_turn(
                    pooled + token * pooled_stride, keys + group * DIM, qk_norm + DIM, eps, rotary,
                    position - (RATIO - 1), group_shifts, of_pairs, 1, 1, DIM, DIM_BLOCK, TURNED,
                )  # fmt: skip


@triton.jit(do_not_specialize=["scores_stride", "first_token", "end_token", "span", "dense_positions"])
def score_groups(
    q, keys, scores, positions, sequences, query_starts, block_tables, table_starts, live,
    q_stride, scores_stride, first_token, end_token, span, dense_positions,
    HEADS: tl.constexpr, HEADS_BLOCK: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, RATIO: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_GROUPS: tl.constexpr,
):  # fmt: skip
    """A program takes `span` tokens, a sequence's at a time, and a share of their groups.

    A tile's columns are its tokens' heads. Each token's lie alike in the registers, so their sum has one order.
    """
    release_successor()
    places, columns = tl.arange(0, TILE_TOKENS), tl.arange(0, DIM_BLOCK)[None, :]
    tokens = first_token + tl.program_id(0) * span + places
    end = tl.minimum(tl.minimum(first_token + (tl.program_id(0) + 1) * span, end_token), tl.load(live))
    selecting = tl.where(tl.load(positions + tokens, mask=tokens < end, other=0) >= dense_positions, tokens, end)
    token = tl.min(selecting, 0)
    wait_for_predecessor()
    while token < end:
        sequence = tl.load(sequences + token)
        count = tl.minimum(tl.load(query_starts + sequence + 1), end) - token
        groups, table = (tl.load(positions + token) + count) // RATIO, block_tables + tl.load(table_starts + sequence)
        rows = tl.arange(0, TILE_TOKENS * HEADS_BLOCK)[:, None]
        mask = (rows // HEADS_BLOCK < count) & (rows % HEADS_BLOCK < HEADS) & (columns < DIM)
        heads = q + (token + rows // HEADS_BLOCK).to(tl.int64) * q_stride + rows % HEADS_BLOCK * DIM
        queries = tl.load(heads + columns, mask=mask, other=0.0)
        targets = scores + (token - first_token + places).to(tl.int64)[None, :] * scores_stride
        for first in range(tl.program_id(1) * TILE_GROUPS, groups, tl.num_programs(1) * TILE_GROUPS):
            group = first + tl.arange(0, TILE_GROUPS)
            stored = _find_slots(table, (tl.minimum(group, groups - 1) * RATIO).to(tl.uint32)) // RATIO
            tile = tl.load(keys + stored.to(tl.int64)[:, None] * DIM + columns, mask=columns < DIM, other=0.0)
            products = tl.dot(tile, tl.trans(queries), input_precision="ieee")
            products = tl.reshape(tl.where(products > 0, products, 0.0), (TILE_GROUPS, TILE_TOKENS, HEADS_BLOCK))
            wanted = (group[:, None] < groups) & (places[None, :] < count)
            tl.store(targets + group[:, None], tl.sum(products, 2), mask=wanted)
        token = tl.min(tl.where(selecting >= token + count, selecting, end), 0)


@triton.jit
def _read_bits(scores, first, groups, BLOCK: tl.constexpr):
    """No score is negative or NaN, so their bits are in their order."""
    places = first + tl.arange(0, BLOCK)
    return tl.load(scores + places, mask=places < groups, other=-1.0).to(tl.int32, bitcast=True)


@triton.jit(do_not_specialize=["scores_stride", "first_token", "top_k"])
def choose_groups(
    scores, out, positions, sequences, block_tables, table_starts, live, scores_stride, first_token, top_k,
    RATIO: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Bisects for the score at which a token's selection is cut. The first BLOCK scores stay in registers."""
    release_successor()
    token = first_token + tl.program_id(0)
    position = tl.load(positions + token, mask=token < tl.load(live), other=0)
    groups = (position + 1) // RATIO
    wait_for_predecessor()
    if groups > top_k:
        row = scores + tl.program_id(0).to(tl.int64) * scores_stride
        held = _read_bits(row, 0, groups, BLOCK)
        low, high, above = tl.full((), 0, tl.int32), tl.full((), PAST_INFINITY, tl.int32), tl.full((), 0, tl.int32)
        while (high - low > 1) & (above < top_k):  # `above` scores reach `high`, and never too many
            middle = low + (high - low) // 2
            counts = (held >= middle).to(tl.int32)
            for first in tl.range(BLOCK, groups, BLOCK, loop_unroll_factor=2):
                counts += (_read_bits(row, first, groups, BLOCK) >= middle).to(tl.int32)
            count = tl.sum(counts, 0)
            fits = count <= top_k
            low, high, above = tl.where(fits, low, middle), tl.where(fits, middle, high), tl.where(fits, count, above)

        table = block_tables + tl.load(table_starts + tl.load(sequences + token))
        targets, ties, taken = out + token.to(tl.int64) * (top_k + 1), top_k - above, tl.full((), 0, tl.int32)
        for start in range(0, groups, BLOCK):
            bits = _read_bits(row, start, groups, BLOCK)
            both = (bits >= high).to(tl.int32) + ((bits == high - 1).to(tl.int32) << 16)  # two counts in one scan
            ranks, totals = tl.cumsum(both, 0), tl.sum(both, 0)
            chosen = (bits >= high) | ((bits == high - 1) & (ranks >> 16 <= ties))
            slots = _find_slots(table, tl.where(chosen, (start + tl.arange(0, BLOCK)) * RATIO, 0).to(tl.uint32))
            tl.store(targets + (taken + (ranks & 0xFFFF) + tl.minimum(ranks >> 16, ties) - 1), slots, mask=chosen)
            tied = tl.minimum(totals >> 16, ties)
            taken, ties = taken + (totals & 0xFFFF) + tied, ties - tied
        tl.store(targets + top_k, _find_slots(table, position // RATIO * RATIO))


@triton.jit
def _sum_selected(
    queries, cache, cache_scales, selection, kv_head, kv_heads, start, stop, scale,
    RATIO: tl.constexpr, DIM: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """Online softmax from nothing, over the selected tokens of ranks `start` to `stop`."""
    ROWS: tl.constexpr = queries.shape[0]
    DIM_BLOCK: tl.constexpr = queries.shape[1]
    best, mass = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros(queries.shape, tl.float32)
    scales = None if cache_scales is None else cache_scales + BLOCK_TOKENS
    for first in range(start, stop, TILE_KEYS):
        ranks = first + tl.arange(0, TILE_KEYS)
        written = tl.minimum(ranks, stop - 1).to(tl.uint32)
        slots = tl.load(selection + written // RATIO).to(tl.uint32) + written % RATIO
        slots = head_slots(slots // BLOCK_TOKENS, slots, kv_head, kv_heads, 0)
        keys = read_cache(cache, cache_scales, slots, queries.dtype, DIM, DIM_BLOCK)
        values = read_cache(cache + BLOCK_TOKENS * DIM, scales, slots, queries.dtype, DIM, DIM_BLOCK)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(ranks[None, :] < stop, scores, -float("inf"))
        peak = tl.maximum(best, tl.max(scores, 1))
        decay, weights = tl.exp2(best - peak), tl.exp2(scores - peak[:, None])
        best, mass = peak, mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(queries.dtype), values, total * decay[:, None], "ieee")
    return best, mass, total


@triton.jit(do_not_specialize=["query_heads", "kv_heads", "offset", "top_k"])
def attend_selected(
    q, cache, cache_scales, selection, out, sums, stats, tickets, positions, live,
    q_stride, out_stride, query_heads, kv_heads, offset, scale, top_k,
    RATIO: tl.constexpr, SPLIT: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes a token and a KV head, with one of its splits or with all. The last split has the open group."""
    release_successor()
    token, kv_head, part, parts = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    splits = tl.cdiv(top_k * RATIO, SPLIT)
    length = tl.load(positions + token, mask=token < tl.load(live), other=0) + 1
    wait_for_predecessor()
    if length // RATIO > top_k:
        first_head, columns = kv_head * GROUP - offset, tl.arange(0, DIM_BLOCK)[None, :]
        _, heads, row_mask = tile_rows(tl.arange(0, TILE_ROWS), 1, first_head, query_heads, GROUP)
        mask, row = row_mask[:, None] & (columns < DIM), token.to(tl.int64)
        queries = tl.load(q + row * q_stride + heads[:, None] * DIM + columns, mask=mask, other=0.0)
        best, mass = tl.full((TILE_ROWS,), NO_SCORE, tl.float32), tl.zeros((TILE_ROWS,), tl.float32)
        total = tl.zeros((TILE_ROWS, DIM_BLOCK), tl.float32)
        for split in range(part, splits, parts):
            stop = tl.where(split == splits - 1, top_k * RATIO + length % RATIO, (split + 1) * SPLIT)
            split_best, split_mass, split_total = _sum_selected(
                queries, cache, cache_scales, selection + row * (top_k + 1), kv_head, kv_heads, split * SPLIT, stop,
                scale, RATIO, DIM, TILE_KEYS,
            )  # fmt: skip
            best, mass, total = fold(best, mass, total, split_best, split_mass, split_total)

        if parts > 1:
            partials = (token * splits + part) * query_heads + heads
            tl.store(sums + partials[:, None] * DIM + columns, total, mask=mask)
            tl.store(stats + partials * 2, best, mask=row_mask)
            tl.store(stats + partials * 2 + 1, mass, mask=row_mask)
            if is_last_of(parts, tickets + token * kv_heads + kv_head):
                merge_splits(
                    sums, stats, out + row * out_stride, out_stride, token * splits, splits, 1, first_head,
                    query_heads, None, GROUP, DIM, DIM_BLOCK,
                )  # fmt: skip
        else:
            tl.store(out + row * out_stride + heads[:, None] * DIM + columns, total / mass[:, None], mask=mask)
