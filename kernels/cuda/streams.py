"""The kernels on several residual streams."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels.cuda.overlap import is_last_of, prefetch_rows, wait_for_inputs


@triton.jit
def add_to_streams(
    x, gates, streams, weight, out, live, x_stride, gates_stride, streams_stride, out_stride, width, eps,
    STREAMS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one stream of one row. A row's are neighbours in the grid, so `x` is read from memory once."""
    wait_for_inputs()
    stream, row = tl.program_id(0) % STREAMS, (tl.program_id(0) // STREAMS).to(tl.int64)
    if row < tl.load(live):
        within = tl.arange(0, BLOCK)
        columns, mask = stream * width + within, within < width
        gains = tl.load(weight + columns, mask=mask)
        total = tl.load(x + row * x_stride + within, mask=mask, other=0.0).to(tl.float32)
        if gates is not None:
            total *= 2 * tl.sigmoid(tl.load(gates + row * gates_stride + stream).to(tl.float32))
            total += tl.load(streams + row * streams_stride + columns, mask=mask, other=0.0)
        scale = tl.rsqrt(tl.sum(total * total, 0) / width + eps)
        tl.debug_barrier()  # the threads that store an element need not be those that loaded it
        tl.store(streams + row * streams_stride + columns, total, mask=mask)
        tl.store(out + row * out_stride + columns, total * scale * gains, mask=mask)


@triton.jit(do_not_specialize=["outputs", "rank", "addend_stride"])
def squeeze_streams(
    x, weight, addend, out, live, partials, tickets, x_stride, addend_stride, out_stride, outputs, rank,
    INPUTS: tl.constexpr, STORED: tl.constexpr, SPLIT: tl.constexpr, APART: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """Each SPLIT inputs are one chain of matrix instructions, and the chains' sums are added in order.

    So few rows, whose tiles would leave most of the GPU idle, can give each chain a program: they are then APART.
    A weight's rows are STORED long.
    """
    SPLITS: tl.constexpr = (STORED + SPLIT - 1) // SPLIT
    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    begin = tl.program_id(2) * SPLIT
    end = tl.minimum(begin + SPLIT, STORED) if APART else STORED
    if APART and tl.program_id(1) == 0:
        prefetch_rows(
            weight + columns * STORED + begin, (end - begin) * (weight.dtype.element_ty.primitive_bitwidth // 8)
        )
    wait_for_inputs()
    count = tl.load(live)
    if tl.program_id(1) * TILE_ROWS < count:
        within = tl.arange(0, TILE_DEPTH)[None, :]
        weights = weight + columns[:, None] * STORED + within
        inputs = x + tl.minimum(rows, count - 1).to(tl.int64)[:, None] * x_stride + within
        total, chain = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32), tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
        for start in range(begin, end, TILE_DEPTH):
            values = tl.load(inputs + start, mask=within < INPUTS - start, other=0.0)
            chain = tl.dot(tl.load(weights + start), values.T, chain, "ieee")
            if not APART and ((start + TILE_DEPTH) % SPLIT == 0) | (start + TILE_DEPTH == STORED):
                total += chain
                chain = tl.zeros_like(chain)

        finishes = True
        if APART:
            tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
            cells = tl.arange(0, TILE_COLUMNS)[:, None] * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]
            sums = partials + tile * (SPLITS * TILE_COLUMNS * TILE_ROWS) + cells
            tl.store(sums + tl.program_id(2) * (TILE_COLUMNS * TILE_ROWS), chain)
            finishes = is_last_of(SPLITS, tickets + tile)
            if finishes:
                for split in tl.static_range(SPLITS):
                    total += tl.load(sums + split * (TILE_COLUMNS * TILE_ROWS), cache_modifier=".cg")
        if finishes:
            places, mask = rows.to(tl.int64)[None, :], (rows < count)[None, :] & (columns < outputs)[:, None]
            if addend is not None:
                total += tl.load(addend + places * addend_stride + columns[:, None], mask=mask, other=0.0).to(
                    tl.float32
                )
            total = tl.where(columns[:, None] < rank, total * tl.sigmoid(total), total)
            tl.store(out + places * out_stride + columns[:, None], total, mask=mask)


@triton.jit
def blend_streams(
    x, gates, out, live, x_stride, gates_stride, out_stride, width, STREAMS: tl.constexpr, BLOCK: tl.constexpr
):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        total, mask = tl.zeros((BLOCK,), tl.float32), columns < width
        for stream in tl.static_range(STREAMS):
            values = tl.load(x + row * x_stride + stream * width + columns, mask=mask, other=0.0)
            weights = tl.load(gates + row * gates_stride + stream * width + columns, mask=mask, other=0.0)
            total += values.to(tl.float32) * tl.sigmoid(weights.to(tl.float32))
        tl.store(out + row * out_stride + columns, total, mask=mask)


@triton.jit
def offer_to_streams(
    queries, keys, value, out, live, queries_stride, keys_stride, value_stride, out_stride, width, scale,
    STREAMS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    wait_for_inputs()
    stream, row = tl.program_id(0) % STREAMS, (tl.program_id(0) // STREAMS).to(tl.int64)
    if row < tl.load(live):
        within = tl.arange(0, BLOCK)
        columns, mask = stream * width + within, within < width
        query = tl.load(queries + row * queries_stride + columns, mask=mask, other=0.0).to(tl.float32)
        key = tl.load(keys + row * keys_stride + columns, mask=mask, other=0.0).to(tl.float32)
        values = tl.load(value + row * value_stride + within, mask=mask, other=0.0).to(tl.float32)
        score = tl.sum(query * key, 0) * scale
        root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
        gate = tl.sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, score)))
        tl.store(out + row * out_stride + columns, values * gate, mask=mask)
