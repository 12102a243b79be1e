"""Kernels that work on one row at a time. Their blocks and warps follow the row's width, never the number of rows."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from lockstep.kernels import layouts
from lockstep.kernels.cuda.activations import activate, activate_gated, soft_cap
from lockstep.kernels.cuda.overlap import wait_for_inputs

BLOCK_TOKENS = tl.constexpr(layouts.BLOCK_TOKENS)


@triton.jit
def find_blocks(block_tables, table_starts, sequences, positions, mask):
    entries = block_tables + tl.load(table_starts + sequences, mask=mask, other=0) + positions // BLOCK_TOKENS
    return tl.load(entries, mask=mask, other=0).to(tl.int64)


@triton.jit
def load_tokens(
    token_ids, positions, sequences, block_tables, table_starts, live, last_sampled, slot_tokens, BLOCK: tl.constexpr
):
    wait_for_inputs()
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tokens < tl.load(live)
    ids = tl.load(token_ids + tokens, mask=mask, other=0)
    ids = tl.where(ids < 0, tl.load(last_sampled - 1 - ids, mask=ids < 0), ids)
    tl.store(token_ids + tokens, ids, mask=mask)
    position = tl.load(positions + tokens, mask=mask, other=0)
    blocks = find_blocks(block_tables, table_starts, tl.load(sequences + tokens, mask=mask, other=0), position, mask)
    tl.store(slot_tokens + blocks * BLOCK_TOKENS + position % BLOCK_TOKENS, ids, mask=mask)


@triton.jit
def _load_optional(values, columns, mask, absent: tl.constexpr):
    if values is None:
        return absent
    else:
        return tl.load(values + columns, mask=mask)


@triton.jit
def _normalize(x, mask, width, eps, KIND: tl.constexpr):
    if KIND == "LAYER":
        x = tl.where(mask, x - tl.sum(x, 0) / width, 0.0)
    if KIND != "NONE":
        x *= tl.rsqrt(tl.sum(x * x, 0) / width + eps)
    return x


@triton.jit(do_not_specialize=["first"])
def add_norm(
    x, residual, weight, bias, out, live, x_stride, residual_stride, out_stride, width, eps, first,
    POST: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.arange(0, BLOCK)
        mask = columns < width
        stream = residual + row * residual_stride + columns
        gains = _load_optional(weight, columns, mask, 1.0)
        total = tl.load(x + row * x_stride + columns, mask=mask, other=0.0).to(tl.float32)
        total += tl.load(stream, mask=columns < tl.where(first == 0, width, 0), other=0.0)
        normed = _normalize(total, mask, width, eps, KIND)
        if not POST:
            tl.store(stream, total, mask=mask)
        normed *= gains
        if bias is not None:
            normed += tl.load(bias + columns, mask=mask)
        if POST:
            tl.store(stream, normed, mask=mask)
        tl.store(out + row * out_stride + columns, normed, mask=mask)


# A row's alignment follows the shard count, and would otherwise choose the order of the sums.
@triton.jit(do_not_specialize=["x", "weight", "bias", "out", "x_stride", "out_stride"])
def norm(x, weight, bias, out, live, x_stride, out_stride, width, eps, KIND: tl.constexpr, BLOCK: tl.constexpr):
    """A program takes one group of `width` columns."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns, mask = tl.program_id(1) * width + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < width
        values = tl.load(x + row * x_stride + columns, mask=mask, other=0.0).to(tl.float32)
        values = _normalize(values, mask, width, eps, KIND) * _load_optional(weight, columns, mask, 1.0)
        tl.debug_barrier()  # `out` may be `x`, and the threads that store an element need not be those that loaded it
        tl.store(out + row * out_stride + columns, values + _load_optional(bias, columns, mask, 0.0), mask=mask)


@triton.jit
def update(
    x, y, live, x_stride, y_stride, width, scale, cap,
    KIND: tl.constexpr, ACTIVATION: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The ops that change each element of `x` on its own. One of `y` serves RUN of them, or with 0 a whole row."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        mask = columns < width
        values = tl.load(x + row * x_stride + columns, mask=mask, other=0.0).to(tl.float32) * scale
        if y is not None:
            others = tl.load(y + row * y_stride + (columns // RUN if RUN else columns * 0), mask=mask, other=0.0)
            others = others.to(tl.float32)
        if KIND == "ADD":
            values += others
        elif KIND == "MULTIPLY":
            values *= others
        elif KIND == "GATE":
            values /= 1 + tl.exp(-others)
        elif KIND == "CLAMP":
            values = tl.clamp(values, -cap, cap)
        elif KIND == "SOFT_CAP":
            values = soft_cap(values, cap)
        elif KIND == "ACTIVATE":
            values = activate(values, ACTIVATION)
        elif KIND == "ACTIVATE_GATED":
            values = activate_gated(values, others, ACTIVATION)
        tl.store(x + row * x_stride + columns, values, mask=mask)


@triton.jit
def clamp(x, bounds, out, live, x_stride, out_stride, width, BLOCK: tl.constexpr):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        mask = columns < width
        values = tl.load(x + row * x_stride + columns, mask=mask).to(tl.float32)
        low, high = tl.load(bounds + columns, mask=mask), tl.load(bounds + width + columns, mask=mask)
        values = tl.where(values < low, low, values)
        tl.store(out + row * out_stride + columns, tl.where(values > high, high, values), mask=mask)


@triton.jit
def take_rows(x, rows, out, live, x_stride, out_stride, width, BLOCK: tl.constexpr):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + tl.load(rows + row).to(tl.int64) * x_stride + columns, mask=columns < width)
        tl.store(out + row * out_stride + columns, values.to(tl.float32), mask=columns < width)


@triton.jit
def put_rows(x, rows, out, live, x_stride, out_stride, width, BLOCK: tl.constexpr):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + row * x_stride + columns, mask=columns < width)
        tl.store(out + tl.load(rows + row).to(tl.int64) * out_stride + columns, values, mask=columns < width)
