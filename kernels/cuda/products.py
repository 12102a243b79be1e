"""Kernels that read weights, which are stored as [outputs / PANEL, inputs / PANEL, PANEL, PANEL], padded with zeros.

A product is computed transposed, weight @ x.T. The weight's side of a tile is then never under 64, so a card uses the
same matrix instruction for one token as for thousands, and a narrow weight is widened in registers.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels.cuda import sizes
from lockstep.kernels.cuda.fp8 import widen

PANEL = tl.constexpr(sizes.PANEL)
SPLIT_PANELS = tl.constexpr(sizes.PRODUCT_SPLIT // sizes.PANEL)
BAND = tl.constexpr(8)  # row tiles that take each column tile together, so that both operands stay in L2


@triton.jit
def _row_offsets(rows, inputs):
    return (rows // PANEL).to(tl.int64) * tl.cdiv(inputs, PANEL) * (PANEL * PANEL) + rows % PANEL * PANEL


@triton.jit
def embed(token_ids, table, out, live, out_stride, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        source = table + _row_offsets(tl.load(token_ids + row), width) + columns // PANEL * (PANEL * PANEL)
        values = tl.load(source + columns % PANEL, mask=columns < width)
        tl.store(out + row * out_stride + columns, values.to(tl.float32), mask=columns < width)


@triton.jit(do_not_specialize=["choices", "capacity"])
def group_by_expert(expert_ids, live, members, counts, choices, capacity, BLOCK: tl.constexpr):
    """One program lists one expert's (token, choice) pairs."""
    expert = tl.program_id(0)
    num_pairs = tl.load(live) * choices
    count = 0
    for start in range(0, num_pairs, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        mine = tl.load(expert_ids + pairs, mask=pairs < num_pairs, other=-1) == expert
        places = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(members + expert * capacity + places, pairs, mask=mine)
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit
def _find_expert(counts, row_tile, num_experts, EXPERTS: tl.constexpr, TILE_ROWS: tl.constexpr):
    """Experts' tiles lie end to end. Returns a tile's expert, its first member, and that expert's number of members."""
    experts = tl.arange(0, EXPERTS)
    sizes = tl.load(counts + experts, mask=experts < num_experts, other=0)
    tiles = tl.cdiv(sizes, TILE_ROWS)
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    first = (row_tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * TILE_ROWS
    return expert, first, tl.sum(tl.where(experts == expert, sizes, 0), 0)


@triton.jit
def _add_partials(total, partials, tickets):
    """Leave this program's split. The last of a tile's programs to do so gets True and the sum of all, in order."""
    COLUMNS: tl.constexpr = total.shape[0]
    ROWS: tl.constexpr = total.shape[1]
    tile, splits = tl.program_id(0), tl.num_programs(1)
    partials += tile * splits * (COLUMNS * ROWS) + tl.arange(0, COLUMNS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
    tl.store(partials + tl.program_id(1) * (COLUMNS * ROWS), total)
    tl.debug_barrier()  # one thread takes the ticket, on behalf of every thread's stores
    last = tl.atomic_add(tickets + tile, 1, sem="acq_rel", scope="gpu") == splits - 1
    if last:
        tl.store(tickets + tile, 0)
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        for split in range(splits):
            total += tl.load(partials + split * (COLUMNS * ROWS), cache_modifier=".cg")
    return last, total


@triton.jit(do_not_specialize=["row_tiles", "num_experts", "capacity", "pairs_per_input"])
def matmul(
    x, weight, scales, bias, out, live, partials, tickets, members, counts,
    x_stride, out_stride, outputs, inputs, row_tiles, num_experts, capacity, pairs_per_input,
    SCALE_BLOCK: tl.constexpr, EXPERTS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid's second size is 1, or the number of splits to give each its own program. The sums are the same."""
    band_tiles = BAND * tl.cdiv(outputs, TILE_COLUMNS)
    band_start, within = tl.program_id(0) // band_tiles * BAND, tl.program_id(0) % band_tiles
    band_height = tl.minimum(row_tiles - band_start, BAND)
    row_tile = band_start + within % band_height
    columns = within // band_height * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    column_mask = columns < outputs

    if EXPERTS:
        expert, first, count = _find_expert(counts, row_tile, num_experts, EXPERTS, TILE_ROWS)
    else:
        expert, first, count = 0, row_tile * TILE_ROWS, tl.load(live)
    if first >= count:
        return
    rows = first + tl.arange(0, TILE_ROWS)
    row_mask = rows < count
    x_rows = rows
    if EXPERTS:
        rows = tl.load(members + expert * capacity + rows, mask=row_mask, other=0)
        x_rows = rows // pairs_per_input

    start, stop = 0, tl.cdiv(inputs, PANEL)
    if tl.num_programs(1) > 1:
        start = tl.program_id(1) * SPLIT_PANELS
        stop = tl.minimum(stop, start + SPLIT_PANELS)

    dtype = x.dtype.element_ty
    depth = tl.arange(0, PANEL)
    stored_rows = tl.cdiv(outputs, PANEL) * PANEL
    weight += _row_offsets(expert * stored_rows + columns % stored_rows, inputs)[:, None] + depth[None, :]
    x += x_rows.to(tl.int64)[None, :] * x_stride + depth[:, None]
    scale_rows = expert * outputs + columns % outputs
    # One loop over all splits keeps the loads' pipeline full. But where the weight is widened in registers, ptxas
    # answers a reset of the accumulator within the loop by running the wgmmas one at a time.
    RUN: tl.constexpr = 2**20 if scales is None else SPLIT_PANELS
    total = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
    for run_start in range(start, stop, RUN):
        split = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
        for panel in range(run_start, tl.minimum(run_start + RUN, stop)):
            square = tl.load(weight + panel * (PANEL * PANEL))
            if SCALE_BLOCK:
                row_scales = scales + scale_rows[:, None] * tl.cdiv(inputs, SCALE_BLOCK)
                if SCALE_BLOCK // PANEL * PANEL == SCALE_BLOCK:
                    square = widen(square) * tl.load(row_scales + panel * PANEL // SCALE_BLOCK)
                else:
                    blocks = tl.minimum(panel * PANEL + depth, inputs - 1) // SCALE_BLOCK
                    square = widen(square) * tl.load(row_scales + blocks[None, :])
            elif square.dtype != dtype:
                square = widen(square)
            inside = row_mask[None, :] & (depth[:, None] < inputs - panel * PANEL)
            split = tl.dot(square.to(dtype), tl.load(x + panel * PANEL, mask=inside, other=0.0), split, "ieee")
            if RUN != SPLIT_PANELS:
                done = panel + 1
                if done % SPLIT_PANELS == 0:
                    total += split
                    split = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
        total += split

    finished = tl.num_programs(1) == 1
    if not finished:
        finished, total = _add_partials(total, partials, tickets)
    if finished:
        if scales is not None and not SCALE_BLOCK:
            total *= tl.load(scales + scale_rows)[:, None]
        if bias is not None:
            total += tl.load(bias + columns, mask=column_mask)[:, None]
        targets = out + rows.to(tl.int64)[None, :] * out_stride + columns[:, None]
        tl.store(targets, total, mask=column_mask[:, None] & row_mask[None, :])
