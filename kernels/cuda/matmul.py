"""Matmuls, dense and by expert, over the weights of `packing.py`.

An output is one chain of matrix instructions over its inputs in order, whatever the tile: there is no split-K. A tile
is computed transposed, weight @ x.T. The weight's side is then never under 64, so a GPU uses the same instruction for
one token as for thousands, and a quantized weight is dequantized in registers.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from lockstep.kernels.cuda import sizes
from lockstep.kernels.cuda.activations import activate, activate_gated
from lockstep.kernels.cuda.blocks import dequantize_blocks
from lockstep.kernels.cuda.dequantize import dequantize_bytes, dequantize_nibbles, stretch
from lockstep.kernels.cuda.overlap import prefetch_rows, release_successor, wait_for_inputs, wait_for_predecessor

GATE_ROWS = tl.constexpr(sizes.GATE_ROWS)
BAND = tl.constexpr(8)  # row tiles that take each column tile together, so that both operands stay in L2


@triton.jit(do_not_specialize=["choices", "capacity"])
def group_by_expert(expert_ids, live, members, counts, choices, capacity, BLOCK: tl.constexpr):
    """One program lists one expert's (token, choice) pairs."""
    wait_for_inputs()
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
def _find_expert(counts, row_tile, TILE_ROWS: tl.constexpr):
    """Experts' tiles lie end to end. Returns a tile's expert, its first member, and that expert's number of members."""
    tiles = tl.cdiv(counts, TILE_ROWS)
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    first = (row_tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * TILE_ROWS
    return expert, first, tl.sum(tl.where(tl.arange(0, counts.shape[0]) == expert, counts, 0), 0)


@triton.jit
def _load_tile(matrix, first_row, rows, stride, start, width, DEPTH: tl.constexpr):
    """Through the tensor memory accelerator if `matrix` is a descriptor. Columns from `width` on read as zeros.

    So do those past a descriptor's end, which lets a tile be deeper than a weight's padding.
    """
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([first_row, start])
    else:
        columns = tl.arange(0, DEPTH)[None, :]
        pointers = matrix + rows.to(tl.int64)[:, None] * stride + columns + start
        return tl.load(pointers) if width is None else tl.load(pointers, mask=columns < width - start, other=0.0)


@triton.jit
def _dequantize(stored, factors, CODES: tl.constexpr, DTYPE: tl.constexpr):
    if CODES is None:
        return stored.to(DTYPE)
    elif CODES == "int4" or CODES == "fp4":
        return dequantize_nibbles(stored, factors, CODES, DTYPE)
    else:
        values = dequantize_bytes(stored, CODES, DTYPE)
        if factors is not None:
            # A scale is often too small for float16.
            values = values * stretch(factors.to(tl.bfloat16) if tl.bfloat16 == DTYPE else factors, values.shape[1])
        return values.to(DTYPE)


@triton.jit
def _await_dot(total):
    """Triton before 3.9 lets a loop refill a wgmma's register operand while it runs, unless the loop uses its sum."""
    if cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0):
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, is_pure=True, pack=1)
    return total


@triton.jit
def _split_columns(tile, PIECES: tl.constexpr):
    if PIECES == 1:
        return (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return _split_columns(left, PIECES // 2) + _split_columns(right, PIECES // 2)


@triton.jit
def _activate(total, ACTIVATION: tl.constexpr, GATED: tl.constexpr):
    """A thread holds sums that are GATE_ROWS weight rows apart, so each gate meets its up without a shuffle."""
    if GATED:
        ROWS: tl.constexpr = total.shape[0]
        OUTPUTS: tl.constexpr = total.shape[1] // 2
        gate, up = total.reshape(ROWS, OUTPUTS // GATE_ROWS, 2, GATE_ROWS).permute(0, 1, 3, 2).split()
        return activate_gated(gate, up, ACTIVATION).reshape(ROWS, OUTPUTS)
    else:
        return activate(total, ACTIVATION)


@triton.jit(do_not_specialize=["num_experts", "capacity", "pairs_per_input", "lead_bytes"])
def matmul(
    x, weight, weight_start, scales, factors, high_bits, order, bias, addend, out, live, members, counts,
    addend_stride, x_stride, weight_stride, out_stride,
    outputs, inputs, stored_rows, num_experts, capacity, pairs_per_input, lead_bytes,
    DTYPE: tl.constexpr, CODES: tl.constexpr, GRAIN: tl.constexpr, GATED: tl.constexpr, EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr, PIECES: tl.constexpr,
    FLATTEN: tl.constexpr, ACTIVATION: tl.constexpr, PER_WORD: tl.constexpr, GROUP: tl.constexpr,
    BLOCKS: tl.constexpr, HEAD_STRIDE: tl.constexpr,
):  # fmt: skip
    """The programs take turns at the live rows' tiles. `stored_rows` counts one expert's, padding included.

    `scales` has one for each row, and `factors` one for each row and GROUP inputs, which GRAIN divides. With a
    layout of BLOCKS, `factors` has its words of scales instead. With a HEAD_STRIDE, every row meets every expert,
    whose inputs lie that far apart in it.
    """
    WRITTEN: tl.constexpr = TILE_COLUMNS // 2 if GATED else TILE_COLUMNS
    PIECE_ROWS: tl.constexpr = TILE_ROWS // PIECES
    column_tiles, all_rows = tl.cdiv(outputs, WRITTEN), stored_rows * num_experts
    if lead_bytes:
        own_rows = tl.minimum(tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS), stored_rows - 1)
        prefetch_rows(weight_start + own_rows.to(tl.int64) * weight_stride, lead_bytes)
    wait_for_predecessor()

    if EXPERTS:
        expert_counts = tl.load(counts + tl.arange(0, EXPERTS), mask=tl.arange(0, EXPERTS) < num_experts, other=0)
        row_tiles = tl.sum(tl.cdiv(expert_counts, TILE_ROWS), 0)
    else:
        count = tl.load(live)
        row_tiles = tl.cdiv(count, TILE_ROWS)
        if HEAD_STRIDE:
            row_tiles *= num_experts
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=FLATTEN):
        band_start, within = tile // (column_tiles * BAND) * BAND, tile % (column_tiles * BAND)
        band_height = tl.minimum(row_tiles - band_start, BAND)
        row_tile, column_tile = band_start + within % band_height, within // band_height
        expert, first, own_x, own_out = 0, row_tile * TILE_ROWS, x, out
        if HEAD_STRIDE:
            expert, first = row_tile % num_experts, row_tile // num_experts * TILE_ROWS
            own_x, own_out = x + expert * HEAD_STRIDE, out + expert * outputs
        if EXPERTS:
            expert, first, count = _find_expert(expert_counts, row_tile, TILE_ROWS)
        # A tile that overhangs reads rows again, and does not write their sums.
        x_rows = tl.minimum(first + tl.arange(0, TILE_ROWS), count - 1)
        if EXPERTS:
            x_rows = tl.load(members + expert * capacity + x_rows) // pairs_per_input
        first_row = expert * stored_rows + column_tile * TILE_COLUMNS
        rows = tl.minimum(first_row + tl.arange(0, TILE_COLUMNS), all_rows - 1)

        total = tl.zeros((TILE_COLUMNS, TILE_ROWS), tl.float32)
        for start in range(0, weight_stride * PER_WORD, TILE_DEPTH):
            stored = _load_tile(weight, first_row, rows, weight_stride, start // PER_WORD, None, TILE_DEPTH // PER_WORD)
            own_factors = None
            if factors is not None and BLOCKS is None:
                groups = tl.minimum(start + tl.arange(0, TILE_DEPTH // GRAIN) * GRAIN, inputs - 1) // GROUP
                own_factors = tl.load(factors + rows[:, None] + groups[None, :] * all_rows)
            if order is None:
                activations = _load_tile(own_x, first, x_rows, x_stride, start, inputs, TILE_DEPTH)
            else:
                ks = start + tl.arange(0, TILE_DEPTH)[None, :]
                picked = tl.load(order + expert * inputs + ks, mask=ks < inputs, other=0)
                pointers = own_x + x_rows.to(tl.int64)[:, None] * x_stride + picked
                activations = tl.load(pointers, mask=ks < inputs, other=0.0)
            if BLOCKS is None:
                values = _dequantize(stored, own_factors, CODES, DTYPE)
            else:
                values = dequantize_blocks(stored, high_bits, factors, rows, all_rows, start, inputs, BLOCKS).to(DTYPE)
            total = tl.dot(values, activations.T, total, "ieee")
            if stored.dtype != DTYPE:
                total = _await_dot(total)
        if scales is not None:
            total *= tl.load(scales + rows)[:, None]
        if not FLATTEN and tile + tl.num_programs(0) >= row_tiles * column_tiles:
            release_successor()

        sources, halves = column_tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS), 0
        if GATED:
            sources, halves = sources // (2 * GATE_ROWS) * GATE_ROWS + sources % GATE_ROWS, sources // GATE_ROWS % 2
        if bias is not None:
            if EXPERTS:
                halves += expert * (2 if GATED else 1)
            total += tl.load(bias + halves * outputs + sources, mask=sources < outputs, other=0.0)[:, None]
        # In pieces, which take few registers and little shared memory to transpose.
        pieces, columns = _split_columns(total, PIECES), column_tile * WRITTEN + tl.arange(0, WRITTEN)
        for piece in tl.static_range(PIECES):
            out_rows = first + piece * PIECE_ROWS + tl.arange(0, PIECE_ROWS)
            mask = (out_rows < count)[:, None] & (columns < outputs)[None, :]
            if EXPERTS:
                out_rows = tl.load(members + expert * capacity + out_rows, mask=out_rows < count, other=0)
            sums = pieces[piece]
            if addend is not None:
                cells = addend + out_rows.to(tl.int64)[None, :] * addend_stride + (halves * outputs + sources)[:, None]
                sums += tl.load(cells, mask=(out_rows < count)[None, :] & (sources < outputs)[:, None], other=0.0).to(
                    tl.float32
                )
            results = _activate(sums.T, ACTIVATION, GATED)
            tl.store(own_out + out_rows.to(tl.int64)[:, None] * out_stride + columns[None, :], results, mask=mask)
