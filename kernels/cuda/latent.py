"""Latent attention. A block holds [BLOCK_TOKENS, latent + rope] rows, and a tile of them serves as keys and as values.

A tile's queries are consecutive (token, head) pairs of one sequence. Splits are summed and folded as in `attention.py`,
but those that were spread are merged by a kernel of their own: a token's partial sums are too many for one program.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels.cuda.attention import NO_SCORE, SPLIT, SPREAD_TOKENS, fold
from lockstep.kernels.cuda.fp8 import to_scaled_fp8, widen
from lockstep.kernels.cuda.overlap import prefetch_rows, release_successor, wait_for_predecessor
from lockstep.kernels.cuda.rowwise import BLOCK_TOKENS, find_blocks

MERGE_SPLITS = tl.constexpr(8)
STRIP_RUN = tl.constexpr(64)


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
def _find_rows(matrix, first, rows, HEADS: tl.constexpr, WIDTH: tl.constexpr, GAP: tl.constexpr):
    """Where these (token, head) pairs are, counting from the `first`."""
    matrix += first * WIDTH + first // HEADS * GAP
    return matrix + (rows * WIDTH + ((first % HEADS).to(tl.int32) + rows) // HEADS * GAP)


@triton.jit
def _read_rows(rows, live, scales, dtype: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    values = tl.load(rows[:, None] + columns, mask=live[:, None] & (columns < WIDTH), other=0.0)
    if scales is not None:
        values = widen(values) * tl.load(scales, mask=live, other=0.0)[:, None]
    return values.to(dtype)


@triton.jit
def _find_blocks(table, first_key, stop, TILE_KEYS: tl.constexpr):
    """Each key's. Loading them as scalars leaves a thread one address to work out for a block, and not for each row."""
    places, blocks = tl.arange(0, TILE_KEYS) // BLOCK_TOKENS, tl.zeros((TILE_KEYS,), tl.int64)
    for place in tl.static_range(TILE_KEYS // BLOCK_TOKENS):
        block = tl.load(table + tl.minimum(first_key + place * BLOCK_TOKENS, stop - 1).to(tl.uint32) // BLOCK_TOKENS)
        blocks = tl.where(places == place, block.to(tl.int64), blocks)
    return blocks


@triton.jit
def _prefetch_tile(cache, table, first_key, end, TILE_KEYS: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    """Shared memory has room for no tile but the next, so the one after that is fetched into L2."""
    if first_key < end:
        keys = tl.minimum(tl.arange(0, TILE_KEYS // BLOCK_TOKENS) * BLOCK_TOKENS + first_key, end - 1)
        starts = cache + tl.load(table + keys // BLOCK_TOKENS).to(tl.int64) * BLOCK_SIZE
        prefetch_rows(starts, BLOCK_SIZE * cache.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def _sum_split(
    absorbed, turned, row_positions, cache, cache_scales, table, split, stop, scale,
    LATENT: tl.constexpr, ROPE: tl.constexpr, TILE_KEYS: tl.constexpr, TRANSPOSED: tl.constexpr,
    PREFETCH: tl.constexpr,
):  # fmt: skip
    """Online softmax from nothing: the best score, the mass beside it, and the weighted latents."""
    ROWS: tl.constexpr = absorbed.shape[0]
    BLOCK_SIZE: tl.constexpr = BLOCK_TOKENS * (LATENT + ROPE)
    AXIS: tl.constexpr = 0 if TRANSPOSED else 1
    best, mass = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((absorbed.shape[1], ROWS) if TRANSPOSED else absorbed.shape, tl.float32)
    end, keys = tl.minimum(split * SPLIT + SPLIT, stop), tl.arange(0, TILE_KEYS)
    if PREFETCH:
        _prefetch_tile(cache, table, split * SPLIT + TILE_KEYS, end, TILE_KEYS, BLOCK_SIZE)
    for first_key in range(split * SPLIT, end, TILE_KEYS):
        blocks, written = _find_blocks(table, first_key, stop, TILE_KEYS), keys < stop - first_key
        rows, scales, rope_scales = cache + blocks * BLOCK_SIZE + keys % BLOCK_TOKENS * (LATENT + ROPE), None, None
        if cache_scales is not None:
            scales = cache_scales + blocks * (2 * BLOCK_TOKENS) + keys % BLOCK_TOKENS
            rope_scales = scales + BLOCK_TOKENS
        latents = _read_rows(rows, written, scales, absorbed.dtype, LATENT, absorbed.shape[1])
        ropes = _read_rows(rows + LATENT, written, rope_scales, absorbed.dtype, ROPE, turned.shape[1])

        if TRANSPOSED:
            scores = tl.dot(latents, absorbed.T, tl.dot(ropes, turned.T, input_precision="ieee"), "ieee")
        else:
            scores = tl.dot(absorbed, latents.T, tl.dot(turned, ropes.T, input_precision="ieee"), "ieee")
        seen = tl.expand_dims(keys, 1 - AXIS) <= tl.expand_dims(row_positions - first_key, AXIS)
        scores = tl.where(seen, scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, AXIS) * scale)
        decay, weights = tl.exp2(best - new_best), tl.exp2(tl.fma(scores, scale, -tl.expand_dims(new_best, AXIS)))
        best, mass = new_best, mass * decay + tl.sum(weights, AXIS)
        total *= tl.expand_dims(decay, AXIS)
        if TRANSPOSED:
            total = tl.dot(latents.T, weights.to(absorbed.dtype), total, "ieee")
        else:
            total = tl.dot(weights.to(absorbed.dtype), latents, total, "ieee")
        if PREFETCH:
            _prefetch_tile(cache, table, first_key + 2 * TILE_KEYS, end, TILE_KEYS, BLOCK_SIZE)
    return best, mass, total.T if TRANSPOSED else total


@triton.jit
def _finish(mass, total):
    """Adding zero settles the sign of a zero, which folding in an empty split could have changed."""
    return tl.fma(total, (1 / mass)[:, None], 0.0)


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


@triton.jit
def _strips(total, STRIPS: tl.constexpr):
    """Strip i has every STRIPS-th run of STRIP_RUN columns. A thread has a share of each, so nothing moves."""
    if STRIPS == 1:
        return (total,)
    else:
        ROWS: tl.constexpr = total.shape[0]
        HALF: tl.constexpr = total.shape[1] // 2
        RUN: tl.constexpr = STRIP_RUN * STRIPS // 2
        low, high = total.reshape(ROWS, HALF // RUN, 2, RUN).permute(0, 1, 3, 2).split()
        return _strips(low.reshape(ROWS, HALF), STRIPS // 2) + _strips(high.reshape(ROWS, HALF), STRIPS // 2)


@triton.jit(do_not_specialize=["capacity"])
def attend_latent(
    absorbed, q, cache, cache_scales, out, sums, stats, positions, query_starts, block_tables, table_starts,
    num_sequences, scale, capacity, HEADS: tl.constexpr, LATENT: tl.constexpr, PLAIN: tl.constexpr, ROPE: tl.constexpr,
    ABSORBED_GAP: tl.constexpr, Q_GAP: tl.constexpr, OUT_GAP: tl.constexpr,
    LATENT_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr, SEQUENCES: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, TRANSPOSED: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """The programs take turns at the step's work items: a tile, with one of its splits or with all.

    `scale` takes a dot product to a power of two. A gap lies between one token's last head and the next one's first.
    The registers hold one split's sums only, so a program keeps those of earlier splits in `sums`, past the `capacity`.
    """
    DTYPE: tl.constexpr = absorbed.dtype.element_ty
    STRIPS: tl.constexpr = 4 if LATENT_BLOCK >= 4 * STRIP_RUN else 1
    release_successor()
    _, runs, spreads, first_partials = _plan_runs(positions, query_starts, num_sequences, capacity, SEQUENCES)
    items = tl.cdiv(runs * HEADS, TILE_ROWS) * spreads
    item_ends, program, programs = tl.cumsum(items, 0), tl.program_id(0), tl.num_programs(0)
    turns = tl.max(item_ends, 0)
    for lap in tl.range(tl.cdiv(turns, programs), disable_licm=True):
        # Back and forth, since a prompt's tiles come longest first.
        turn = lap * programs + tl.where(lap % 2 == 0, program, programs - 1 - program)
        if turn < turns:
            own = (item_ends > turn) & (item_ends - items <= turn)
            sequence, left = _pick(own, tl.arange(0, SEQUENCES)), _pick(own, item_ends) - 1 - turn
            first_token = tl.load(query_starts + sequence)
            num_rows = (tl.load(query_starts + sequence + 1) - first_token) * HEADS
            first_position, spread = tl.load(positions + first_token), _pick(own, spreads) > 1
            # The tiles that read one split run side by side, and so share it in L2.
            first_row, part = left % tl.cdiv(num_rows, TILE_ROWS) * TILE_ROWS, left // tl.cdiv(num_rows, TILE_ROWS)
            stop = first_position + (tl.minimum(first_row + TILE_ROWS, num_rows) - 1) // HEADS + 1
            last, table = tl.where(spread, part, (stop - 1) // SPLIT), block_tables + tl.load(table_starts + sequence)
            partial = _pick(own, first_partials) * HEADS + part * num_rows + first_row
            partial = tl.where(spread, partial, capacity * HEADS + program * TILE_ROWS)

            rows, own_row = tl.arange(0, TILE_ROWS), (first_token * HEADS + first_row).to(tl.int64)
            live, row_positions = rows < num_rows - first_row, first_position + (first_row + rows) // HEADS
            own_absorbed = _find_rows(absorbed, own_row, rows, HEADS, LATENT, ABSORBED_GAP)
            own_q = _find_rows(q + PLAIN, own_row, rows, HEADS, PLAIN + ROPE, Q_GAP)
            wait_for_predecessor()
            queries = _read_rows(own_absorbed, live, None, DTYPE, LATENT, LATENT_BLOCK)
            turned = _read_rows(own_q, live, None, DTYPE, ROPE, ROPE_BLOCK)
            best, mass = tl.full((TILE_ROWS,), NO_SCORE, tl.float32), tl.zeros((TILE_ROWS,), tl.float32)
            for split in tl.range(part, last + 1, disable_licm=True):
                split_best, split_mass, total = _sum_split(
                    queries, turned, row_positions, cache, cache_scales, table, split, stop, scale,
                    LATENT, ROPE, TILE_KEYS, TRANSPOSED, PREFETCH,
                )  # fmt: skip
                # As `fold`, which is exact from nothing: so a spread item's sums stay its split's.
                new_best = tl.maximum(best, split_best)
                old, new = tl.exp2(best - new_best), tl.exp2(split_best - new_best)
                best, mass = new_best, mass * old + split_mass * new
                strips, within = _strips(total, STRIPS), tl.arange(0, LATENT_BLOCK // STRIPS)[None, :]
                for strip in tl.static_range(STRIPS):
                    columns = within // STRIP_RUN * (STRIPS * STRIP_RUN) + within % STRIP_RUN + strip * STRIP_RUN
                    kept = sums + partial * LATENT + (rows[:, None] * LATENT + columns)
                    mask = live[:, None] & (columns < LATENT)
                    folded = strips[strip] * new[:, None]
                    if split > part:
                        folded += tl.load(kept, mask=mask, other=0.0) * old[:, None]
                        tl.debug_barrier()  # the threads that store an element need not be those that loaded it
                    if spread | (split < last):
                        tl.store(kept, folded, mask=mask)
                    else:
                        targets = _find_rows(out, own_row, rows, HEADS, LATENT, OUT_GAP)[:, None] + columns
                        tl.store(targets, _finish(mass, folded), mask=mask)
            tl.store(stats + (partial + rows) * 2, best, mask=live & spread)
            tl.store(stats + (partial + rows) * 2 + 1, mass, mask=live & spread)
    if program == 0:  # it may have had no item
        wait_for_predecessor()


@triton.jit(do_not_specialize=["capacity"])
def merge_latent(
    sums, stats, out, positions, query_starts, num_sequences, capacity,
    HEADS: tl.constexpr, LATENT: tl.constexpr, OUT_GAP: tl.constexpr, LATENT_BLOCK: tl.constexpr,
    SEQUENCES: tl.constexpr,
):  # fmt: skip
    """The programs take turns at the (token, head) pairs of the sequences whose splits were spread."""
    release_successor()
    starts, runs, spreads, first_partials = _plan_runs(positions, query_starts, num_sequences, capacity, SEQUENCES)
    counts = tl.where(spreads > 1, runs * HEADS, 0)
    ends, columns = tl.cumsum(counts, 0), tl.arange(0, LATENT_BLOCK)[None, :]
    for turn in range(tl.program_id(0), tl.max(ends, 0), tl.num_programs(0)):
        own = (ends > turn) & (ends - counts <= turn)
        num_rows, parts, row = _pick(own, counts), _pick(own, spreads), turn - _pick(own, ends - counts)
        first = _pick(own, first_partials) * HEADS + row + tl.arange(0, 1)
        target = _find_rows(out, (_pick(own, starts) * HEADS).to(tl.int64), row, HEADS, LATENT, OUT_GAP)
        best, mass = tl.full((1,), NO_SCORE, tl.float32), tl.zeros((1,), tl.float32)
        total = tl.zeros((1, LATENT_BLOCK), tl.float32)
        wait_for_predecessor()
        for start in range(0, parts, MERGE_SPLITS):
            # All of these loads are in flight at once. A split that is not there is an exact no-op.
            for index in tl.static_range(MERGE_SPLITS):
                partial, there = first + (start + index) * num_rows, start + index < parts
                split_best = tl.load(stats + partial * 2, mask=there, other=NO_SCORE)
                split_mass = tl.load(stats + partial * 2 + 1, mask=there, other=0.0)
                split_total = tl.load(sums + partial[:, None] * LATENT + columns, there & (columns < LATENT), 0.0)
                best, mass, total = fold(best, mass, total, split_best, split_mass, split_total)
        tl.store(target + columns, _finish(mass, total), mask=columns < LATENT)
    wait_for_predecessor()  # it may have had no turn
