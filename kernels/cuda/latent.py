"""Latent attention. A block holds [BLOCK_TOKENS, latent + rope] rows, and a tile of them serves as keys and as values.

A tile's queries are consecutive (token, head) pairs of one sequence. Splits are summed and folded as in `attention.py`,
but those that were spread are merged by a kernel of their own: a token's partial sums are too many for one program.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels.cuda.attention import NO_SCORE, SPLIT, SPREAD_TOKENS, _fold
from lockstep.kernels.cuda.fp8 import to_fp8_code, widen
from lockstep.kernels.cuda.overlap import prefetch_rows, release_successor, wait_for_predecessor
from lockstep.kernels.cuda.rowwise import BLOCK_TOKENS, find_blocks

MERGE_SPLITS = tl.constexpr(8)


@triton.jit
def _turned(pointers, mask, angles, PAIRS: tl.constexpr, GAP: tl.constexpr):
    low = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(pointers + GAP, mask=mask, other=0.0).to(tl.float32)
    cos, sin = tl.load(angles, mask=mask, other=1.0), tl.load(angles + PAIRS, mask=mask, other=0.0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _peak(x):
    """The largest magnitude, with infinity for a NaN."""
    return tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1, keep_dims=True)


@triton.jit
def to_scaled_fp8(x, scale, LIMIT: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    divisor = tl.broadcast_to(tl.where(scale > 0, scale, 1.0), x.shape)
    return to_fp8_code(tl.clamp(tl.div_rn(x, divisor), -LIMIT, LIMIT), MANTISSA_BITS)


# A row's alignment follows the shard count, and would otherwise choose the order of the norm's sum.
@triton.jit(do_not_specialize=["q", "kv", "q_stride", "kv_stride", "heads", "row_programs"])
def store_latent(
    q, kv, gains, rotary, cache, cache_scales, positions, sequences, block_tables, table_starts, live,
    q_stride, kv_stride, heads, eps, row_programs, LATENT: tl.constexpr, PLAIN: tl.constexpr, PAIRS: tl.constexpr,
    LATENT_BLOCK: tl.constexpr, PAIRS_BLOCK: tl.constexpr, ROWS: tl.constexpr, VECTORS: tl.constexpr,
    INTERLEAVED: tl.constexpr, LIMIT: tl.constexpr, RANGE: tl.constexpr, FP8_MANTISSA: tl.constexpr,
):  # fmt: skip
    """Each of the first `row_programs` stores ROWS rows. Each further one turns VECTORS heads of the queries.

    LIMIT is the largest number of the cache's type, and RANGE the largest that attention can read back.
    """
    GAP: tl.constexpr = 1 if INTERLEAVED else PAIRS
    release_successor()
    pairs = tl.arange(0, PAIRS_BLOCK)[None, :]
    lows = 2 * pairs if INTERLEAVED else pairs
    if tl.program_id(0) >= row_programs:
        vectors = (tl.program_id(0) - row_programs) * VECTORS + tl.arange(0, VECTORS)[:, None]
        owners = (vectors // heads).to(tl.int64)
        turns = owners < tl.load(live)
        angles = rotary + (tl.load(positions + owners, mask=turns, other=0).to(tl.int64) * (2 * PAIRS) + pairs)
        turned = q + owners * q_stride + vectors % heads * (PLAIN + 2 * PAIRS) + PLAIN + lows
        wait_for_predecessor()
        q_low, q_high = _turned(turned, turns & (pairs < PAIRS), angles, PAIRS, GAP)
        tl.debug_barrier()  # the threads that store an element need not be those that loaded it
        tl.store(turned, q_low, mask=turns & (pairs < PAIRS))
        tl.store(turned + GAP, q_high, mask=turns & (pairs < PAIRS))
        return

    tokens, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, LATENT_BLOCK)[None, :]
    is_live, rows = tokens < tl.load(live), kv + tokens.to(tl.int64) * kv_stride
    position = tl.load(positions + tokens, mask=is_live, other=0)
    sequence = tl.load(sequences + tokens, mask=is_live, other=0)
    blocks = find_blocks(block_tables, table_starts, sequence, position, is_live).to(tl.int64)
    mask, paired, offsets = is_live & (columns < LATENT), is_live & (pairs < PAIRS), position % BLOCK_TOKENS

    wait_for_predecessor()
    latent = tl.load(rows + columns, mask=mask, other=0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent, 1, keep_dims=True) / LATENT + eps)
    latent *= tl.load(gains + columns, mask=columns < LATENT, other=0.0)
    low, high = _turned(
        rows + LATENT + lows, paired, rotary + (position.to(tl.int64) * (2 * PAIRS) + pairs), PAIRS, GAP
    )

    latent_peak, rope_peak = _peak(latent), tl.maximum(_peak(low), _peak(high))
    fits = tl.maximum(latent_peak, rope_peak) <= RANGE
    latent, low, high = tl.where(fits, latent, 0.0), tl.where(fits, low, 0.0), tl.where(fits, high, 0.0)
    if cache_scales is not None:
        latent_scale, rope_scale = tl.div_rn(tl.where(fits, latent_peak, 0.0), LIMIT), tl.div_rn(rope_peak, LIMIT)
        cache_scales += blocks * (2 * BLOCK_TOKENS) + offsets
        tl.store(cache_scales, latent_scale, mask=is_live)
        tl.store(cache_scales + BLOCK_TOKENS, tl.where(fits, rope_scale, float("nan")), mask=is_live)
        latent = to_scaled_fp8(latent, latent_scale, LIMIT, FP8_MANTISSA)
        low = to_scaled_fp8(low, rope_scale, LIMIT, FP8_MANTISSA)
        high = to_scaled_fp8(high, rope_scale, LIMIT, FP8_MANTISSA)
    else:
        low = tl.where(fits, low, float("nan"))
    cache += (blocks * BLOCK_TOKENS + offsets) * (LATENT + 2 * PAIRS)
    tl.store(cache + columns, latent, mask=mask)
    tl.store(cache + LATENT + lows, low, mask=paired)
    tl.store(cache + LATENT + lows + GAP, high, mask=paired)


@triton.jit
def _read_rows(rows, scales, dtype: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    if WIDTH == BLOCK:
        values = tl.load(rows[:, None] + columns)
    else:
        values = tl.load(rows[:, None] + columns, mask=columns < WIDTH, other=0.0)
    if scales is not None:
        values = widen(values) * tl.load(scales)[:, None]
    return values.to(dtype)


@triton.jit
def _find_blocks(table, first_key, stop, TILE_KEYS: tl.constexpr):
    """Other slots may hold NaN. Reading a written one in their place, with no weight, costs less than masking."""
    return tl.load(table + tl.minimum(first_key + tl.arange(0, TILE_KEYS), stop - 1).to(tl.uint32) // BLOCK_TOKENS)


@triton.jit
def _dot(a, b, total, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        return tl.dot(b.T, a.T, total.T, "ieee").T
    else:
        return tl.dot(a, b, total, "ieee")


@triton.jit
def _sum_split(
    absorbed, turned, row_positions, cache, cache_scales, table, split, stop, scale,
    LATENT: tl.constexpr, ROPE: tl.constexpr, TILE_KEYS: tl.constexpr, TRANSPOSED: tl.constexpr,
    PREFETCH: tl.constexpr,
):  # fmt: skip
    """Online softmax from nothing: the best score, the mass beside it, and the weighted latents."""
    ROWS: tl.constexpr = absorbed.shape[0]
    BLOCK_SIZE: tl.constexpr = BLOCK_TOKENS * (LATENT + ROPE)
    best, mass = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros(absorbed.shape, tl.float32)
    end = tl.minimum(split * SPLIT + SPLIT, stop)
    for first_key in range(split * SPLIT, end, TILE_KEYS):
        key_positions = first_key + tl.arange(0, TILE_KEYS)
        blocks = _find_blocks(table, first_key, stop, TILE_KEYS).to(tl.int64)
        offsets = tl.minimum(key_positions, stop - 1) % BLOCK_TOKENS
        rows, scales, rope_scales = cache + blocks * BLOCK_SIZE + offsets * (LATENT + ROPE), None, None
        if cache_scales is not None:
            scales = cache_scales + blocks * (2 * BLOCK_TOKENS) + offsets
            rope_scales = scales + BLOCK_TOKENS
        latents = _read_rows(rows, scales, absorbed.dtype, LATENT, absorbed.shape[1])
        ropes = _read_rows(rows + LATENT, rope_scales, absorbed.dtype, ROPE, turned.shape[1])
        if PREFETCH and first_key + TILE_KEYS < end:
            ahead = tl.minimum(first_key + TILE_KEYS + tl.arange(0, TILE_KEYS // BLOCK_TOKENS) * BLOCK_TOKENS, stop - 1)
            starts = cache + tl.load(table + ahead // BLOCK_TOKENS).to(tl.int64) * BLOCK_SIZE
            prefetch_rows(starts, BLOCK_SIZE * cache.dtype.element_ty.primitive_bitwidth // 8)

        scores = _dot(turned, ropes.T, tl.zeros((ROWS, TILE_KEYS), tl.float32), TRANSPOSED)
        scores = _dot(absorbed, latents.T, scores, TRANSPOSED)
        scores = tl.where(key_positions[None, :] <= row_positions[:, None], scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1) * scale)
        decay, weights = tl.exp2(best - new_best), tl.exp2(tl.fma(scores, scale, -new_best[:, None]))
        best, mass = new_best, mass * decay + tl.sum(weights, 1)
        total = _dot(weights.to(absorbed.dtype), latents, total * decay[:, None], TRANSPOSED)
    return best, mass, total


@triton.jit
def _plan_runs(positions, query_starts, num_sequences, capacity, SEQUENCES: tl.constexpr):
    """For each sequence: its first token, how many it has, a tile's work items, and where its partial sums start.

    A short run's splits are spread, an item each, for as long as there is room for every token's partial sums.
    """
    sequences = tl.arange(0, SEQUENCES)
    live = sequences < tl.load(num_sequences)
    starts = tl.load(query_starts + sequences, mask=live, other=0)
    tokens = tl.load(query_starts + sequences + 1, mask=live, other=0) - starts
    splits = tl.cdiv(tl.load(positions + starts, mask=tokens > 0, other=0) + tokens, SPLIT)
    partials = tl.where((splits > 1) & (tokens <= SPREAD_TOKENS), tokens * splits, 0)
    ends = tl.cumsum(partials, 0)
    return starts, tokens, tl.where((partials > 0) & (ends <= capacity), splits, 1), ends - partials


@triton.jit
def _pick(chosen, values):
    return tl.sum(tl.where(chosen, values, 0), 0)


@triton.jit(do_not_specialize=["heads", "capacity"])
def attend_latent(
    absorbed, q, cache, cache_scales, out, sums, stats, positions, query_starts, block_tables, table_starts,
    num_sequences, absorbed_stride, q_stride, out_stride, heads, scale, capacity,
    LATENT: tl.constexpr, PLAIN: tl.constexpr, ROPE: tl.constexpr, LATENT_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    SEQUENCES: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TRANSPOSED: tl.constexpr,
    PREFETCH: tl.constexpr,
):  # fmt: skip
    """The programs take turns at the step's work items: a tile, with one of its splits or with all.

    `scale` takes a dot product to a power of two.
    """
    DTYPE: tl.constexpr = absorbed.dtype.element_ty
    release_successor()
    _, runs, spreads, first_partials = _plan_runs(positions, query_starts, num_sequences, capacity, SEQUENCES)
    items = tl.cdiv(runs * heads, TILE_ROWS) * spreads
    item_ends, program, programs = tl.cumsum(items, 0), tl.program_id(0), tl.num_programs(0)
    turns = tl.max(item_ends, 0)
    for lap in tl.range(tl.cdiv(turns, programs), disable_licm=True):
        # Back and forth, since a prompt's tiles come longest first.
        turn = lap * programs + tl.where(lap % 2 == 0, program, programs - 1 - program)
        if turn < turns:
            own = (item_ends > turn) & (item_ends - items <= turn)
            sequence, left = _pick(own, tl.arange(0, SEQUENCES)), _pick(own, item_ends) - 1 - turn
            first_token = tl.load(query_starts + sequence)
            num_rows = (tl.load(query_starts + sequence + 1) - first_token) * heads
            first_position, parts = tl.load(positions + first_token), _pick(own, spreads)
            # The tiles that read one split run side by side, and so share it in L2.
            tile, part = left % tl.cdiv(num_rows, TILE_ROWS), left // tl.cdiv(num_rows, TILE_ROWS)
            stop = first_position + (tl.minimum(tile * TILE_ROWS + TILE_ROWS, num_rows) - 1) // heads + 1
            table = block_tables + tl.load(table_starts + sequence)

            # A tile that overhangs reads its last row again.
            rows = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
            places, row_heads = tl.minimum(rows, num_rows - 1) // heads, tl.minimum(rows, num_rows - 1) % heads
            tokens = (first_token + places).to(tl.int64)
            wait_for_predecessor()
            own_absorbed = _read_rows(
                absorbed + tokens * absorbed_stride + row_heads * LATENT, None, DTYPE, LATENT, LATENT_BLOCK
            )
            turned = _read_rows(
                q + tokens * q_stride + row_heads * (PLAIN + ROPE) + PLAIN, None, DTYPE, ROPE, ROPE_BLOCK
            )
            best, mass = tl.full((TILE_ROWS,), NO_SCORE, tl.float32), tl.zeros((TILE_ROWS,), tl.float32)
            total = tl.zeros((TILE_ROWS, LATENT_BLOCK), tl.float32)
            for split in range(part, tl.where(parts > 1, part + 1, tl.cdiv(stop, SPLIT))):
                split_best, split_mass, split_total = _sum_split(
                    own_absorbed, turned, first_position + places, cache, cache_scales, table, split, stop, scale,
                    LATENT, ROPE, TILE_KEYS, TRANSPOSED, PREFETCH,
                )  # fmt: skip
                # Folding into nothing is exact, so a spread item's sums stay its split's.
                best, mass, total = _fold(best, mass, total, split_best, split_mass, split_total)

            columns, live = tl.arange(0, LATENT_BLOCK)[None, :], rows < num_rows
            mask = live[:, None] & (columns < LATENT)
            if parts > 1:
                partials = (_pick(own, first_partials) + places * parts + part) * heads + row_heads
                tl.store(stats + partials * 2, best, mask=live)
                tl.store(stats + partials * 2 + 1, mass, mask=live)
                tl.store(sums + partials[:, None] * LATENT + columns, total, mask=mask)
            else:
                targets = out + (tokens * out_stride + row_heads * LATENT)[:, None] + columns
                tl.store(targets, total * (1 / mass)[:, None], mask=mask)
    if program == 0:  # it may have had no item
        wait_for_predecessor()


@triton.jit(do_not_specialize=["heads", "capacity"])
def merge_latent(
    sums, stats, out, positions, query_starts, num_sequences, out_stride, heads, capacity,
    LATENT: tl.constexpr, LATENT_BLOCK: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    """The programs take turns at the (token, head) pairs of the sequences whose splits were spread."""
    release_successor()
    starts, runs, spreads, first_partials = _plan_runs(positions, query_starts, num_sequences, capacity, SEQUENCES)
    counts = tl.where(spreads > 1, runs * heads, 0)
    ends, columns = tl.cumsum(counts, 0), tl.arange(0, LATENT_BLOCK)[None, :]
    num_rows = tl.max(ends, 0)
    wait_for_predecessor()
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        own = (ends > row) & (ends - counts <= row)
        within, parts = row - _pick(own, ends - counts), _pick(own, spreads)
        first = (_pick(own, first_partials) + within // heads * parts) * heads + within % heads + tl.arange(0, 1)
        best, mass = tl.full((1,), NO_SCORE, tl.float32), tl.zeros((1,), tl.float32)
        total = tl.zeros((1, LATENT_BLOCK), tl.float32)
        for start in range(0, parts, MERGE_SPLITS):
            # All of these loads are in flight at once. A split that is not there is an exact no-op.
            for index in tl.static_range(MERGE_SPLITS):
                partial, there = first + (start + index) * heads, start + index < parts
                split_best = tl.load(stats + partial * 2, mask=there, other=NO_SCORE)
                split_mass = tl.load(stats + partial * 2 + 1, mask=there, other=0.0)
                split_total = tl.load(sums + partial[:, None] * LATENT + columns, there & (columns < LATENT), 0.0)
                best, mass, total = _fold(best, mass, total, split_best, split_mass, split_total)
        target = out + (_pick(own, starts) + within // heads).to(tl.int64) * out_stride + within % heads * LATENT
        tl.store(target + columns, total * (1 / mass)[:, None], mask=columns < LATENT)
