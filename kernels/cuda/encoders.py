"""Rope and attention without a cache, pooling, and scaling to unit length.

Tiles of queries and of keys count from their run's start, so a run's bits do not follow its place in the step.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels import layouts
from lockstep.kernels.cuda.attention import LOG2_E, NO_SCORE, find_angles
from lockstep.kernels.cuda.overlap import wait_for_inputs

LEAST_LENGTH = tl.constexpr(layouts.LEAST_LENGTH)


@triton.jit(do_not_specialize=["heads", "shifts"])
def rope(
    x, rotary, positions, live, x_stride, heads, shifts, of_pairs, AXES: tl.constexpr,
    DIM: tl.constexpr, TURNED: tl.constexpr, GAP: tl.constexpr, VECTORS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes VECTORS heads in a row, of whichever tokens, and turns the first TURNED pairs of each.

    A pair's dimensions are GAP apart.
    """
    wait_for_inputs()
    vectors, pairs = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None], tl.arange(0, BLOCK)[None, :]
    tokens = vectors // heads
    is_live = tokens < tl.load(live)
    mask = is_live & (pairs < TURNED)
    position = tl.zeros_like(tokens)
    if positions is not None:
        position = tl.load(positions + tokens, mask=is_live, other=0)
    rotary = find_angles(rotary, position, shifts, of_pairs, tokens, pairs, mask, TURNED, AXES)
    cos, sin = tl.load(rotary, mask=mask, other=1.0), tl.load(rotary + TURNED, mask=mask, other=0.0)
    lows = x + tokens.to(tl.int64) * x_stride + vectors % heads * DIM + (pairs + pairs // GAP * GAP)
    highs = lows + GAP
    low, high = tl.load(lows, mask=mask, other=0.0).to(tl.float32), tl.load(highs, mask=mask, other=0.0).to(tl.float32)
    tl.debug_barrier()  # the threads that store an element need not be those that loaded it
    tl.store(lows, low * cos - high * sin, mask=mask)
    tl.store(highs, high * cos + low * sin, mask=mask)


@triton.jit
def _find_run(starts, count, tile, TILE_ROWS: tl.constexpr):
    """Run i owns the tiles from starts[i] // TILE_ROWS + i on, which leaves each enough. Found by bisection."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) // TILE_ROWS + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit(do_not_specialize=["bias", "query_heads", "kv_heads", "group", "offset", "reach", "distances"])
def attend_both_ways(
    qkv, out, starts, count, bias, qkv_stride, out_stride, query_heads, kv_heads, group, offset, scale, reach,
    distances, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes one head of a tile of queries. `scale` takes a dot product to a power of two."""
    wait_for_inputs()
    tile, head, live = tl.program_id(0), tl.program_id(1), tl.load(count)
    run = _find_run(starts, live, tile, TILE_ROWS)
    start = tl.load(starts + run)
    length = tl.load(starts + tl.minimum(run + 1, live)) - start
    first = (tile - start // TILE_ROWS - run) * TILE_ROWS
    if (first >= 0) & (first < length):
        places, columns = first + tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
        mask = (places < length) & (columns < DIM)
        rows = qkv + start.to(tl.int64) * qkv_stride
        queries = tl.load(rows + places.to(tl.int64) * qkv_stride + head * DIM + columns, mask=mask, other=0.0)
        key_rows = rows + (query_heads + (head + offset) // group) * DIM
        best, mass = tl.full((TILE_ROWS,), NO_SCORE, tl.float32), tl.zeros((TILE_ROWS,), tl.float32)
        total = tl.zeros((TILE_ROWS, DIM_BLOCK), tl.float32)
        nearest = tl.maximum(first - reach, 0) // TILE_KEYS * TILE_KEYS
        for first_key in range(nearest, tl.minimum(first + TILE_ROWS + reach, length), TILE_KEYS):
            key_places = first_key + tl.arange(0, TILE_KEYS)
            # The next run's rows may hold NaN. Reading the last row in their place costs less than masking.
            pointers = key_rows + tl.minimum(key_places, length - 1).to(tl.int64)[:, None] * qkv_stride + columns
            keys = tl.load(pointers, mask=columns < DIM, other=0.0)
            values = tl.load(pointers + kv_heads * DIM, mask=columns < DIM, other=0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
            ahead = key_places[None, :] - places
            if bias is not None:
                entries = tl.minimum(tl.maximum(distances // 2 + ahead, 0), distances - 1)
                scores += tl.load(bias + head * distances + entries) * LOG2_E
            scores = tl.where((key_places[None, :] < length) & (tl.abs(ahead) <= reach), scores, -float("inf"))
            new_best = tl.maximum(best, tl.max(scores, 1))
            decay, weights = tl.exp2(best - new_best), tl.exp2(scores - new_best[:, None])
            best, mass = new_best, mass * decay + tl.sum(weights, 1)
            total = tl.dot(weights.to(queries.dtype), values, total * decay[:, None], "ieee")
        targets = out + (start + places).to(tl.int64) * out_stride + head * DIM + columns
        tl.store(targets, total / mass[:, None], mask=mask)


@triton.jit
def pool(x, starts, count, skips, out, x_stride, out_stride, width, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """A program takes some columns of a run, a row at a time."""
    wait_for_inputs()
    run = tl.program_id(0)
    if run < tl.load(count):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        start, end = tl.load(starts + run), tl.load(starts + run + 1)
        first = start
        if skips is not None:
            first += tl.minimum(tl.load(skips + run), end - start)
        if KIND == "FIRST":
            end = tl.minimum(first + 1, end)
        if KIND == "LAST":
            first = tl.maximum(end - 1, first)
        total, mass = tl.full((BLOCK,), -float("inf") if KIND == "MAX" else 0.0, tl.float32), 0.0
        for row in tl.range(first, end, loop_unroll_factor=8):
            place = tl.cast(row, tl.int64)
            values = tl.load(x + place * x_stride + columns, mask=columns < width, other=0.0).to(tl.float32)
            weight = (place - start + 1).to(tl.float32) if KIND == "WEIGHTED_MEAN" else 1.0
            mass += weight
            if KIND == "MAX":
                total = tl.where((values > total) | (values != values), values, total)
            else:
                total += values * weight
        if KIND != "MAX":
            total /= tl.sqrt(mass) if KIND == "MEAN_SQRT_LENGTH" else mass
        tl.store(out + run.to(tl.int64) * out_stride + columns, tl.where(first < end, total, 0.0), mask=columns < width)


# A row's alignment would otherwise choose the order of the sums.
@triton.jit(do_not_specialize=["x", "x_stride"])
def normalize(x, live, x_stride, width, BLOCK: tl.constexpr):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.arange(0, BLOCK)
        places, mask = x + row * x_stride + columns, columns < width
        values = tl.load(places, mask=mask, other=0.0)
        length = tl.sqrt(tl.sum(values * values, 0))
        values /= tl.where(length < LEAST_LENGTH, LEAST_LENGTH, length)
        tl.debug_barrier()  # the threads that store an element need not be those that loaded it
        tl.store(places, values, mask=mask)
