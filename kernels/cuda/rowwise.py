"""Kernels that work on one row at a time. Their blocks and warps follow the row's width, never the number of rows."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from lockstep.kernels import layouts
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


@triton.jit(do_not_specialize=["first"])
def add_rms_norm(
    x, residual, weight, out, live, x_stride, residual_stride, out_stride, width, eps, first, BLOCK: tl.constexpr
):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.arange(0, BLOCK)
        mask = columns < width
        stream = residual + row * residual_stride + columns
        gains = tl.load(weight + columns, mask=mask)
        total = tl.load(x + row * x_stride + columns, mask=mask, other=0.0).to(tl.float32)
        total += tl.load(stream, mask=columns < tl.where(first == 0, width, 0), other=0.0)
        scale = tl.rsqrt(tl.sum(total * total, 0) / width + eps)
        tl.store(stream, total, mask=mask)
        tl.store(out + row * out_stride + columns, total * scale * gains, mask=mask)


@triton.jit(do_not_specialize=["logits_stride", "num_experts", "choices", "normalize"])
def route(logits, expert_ids, shares, live, logits_stride, num_experts, choices, normalize, BLOCK: tl.constexpr):
    wait_for_inputs()
    row = tl.program_id(0)
    if row < tl.load(live):
        experts = tl.arange(0, BLOCK)
        scores = tl.load(logits + row * logits_stride + experts, mask=experts < num_experts, other=-float("inf"))
        # Even a row of NaNs must name distinct experts that exist, since later kernels index by them.
        scores = tl.where(scores == scores, scores, -float("inf"))
        places = tl.full((BLOCK,), -1, tl.int32)
        for place in range(choices):
            best = tl.max(tl.where(places < 0, scores, -float("inf")), 0)
            chosen = tl.min(tl.where((places < 0) & (scores == best), experts, BLOCK), 0)
            places = tl.where(experts == chosen, place, places)
        weights = tl.exp(scores - tl.max(scores, 0))
        total = tl.sum(tl.where((places >= 0) | (normalize == 0), weights, 0.0), 0)
        tl.store(expert_ids + row * choices + places, experts, mask=places >= 0)
        tl.store(shares + row * choices + places, weights / total, mask=places >= 0)


@triton.jit(do_not_specialize=["choices"])
def combine_experts(x, shares, out, live, x_stride, out_stride, width, choices, BLOCK: tl.constexpr):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for choice in range(choices):
            pair = row * choices + choice
            total += tl.load(x + pair * x_stride + columns, mask=columns < width).to(tl.float32) * tl.load(
                shares + pair
            )
        tl.store(out + row * out_stride + columns, total, mask=columns < width)


@triton.jit
def take_rows(x, rows, out, live, x_stride, out_stride, width, BLOCK: tl.constexpr):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + tl.load(rows + row).to(tl.int64) * x_stride + columns, mask=columns < width)
        tl.store(out + row * out_stride + columns, values.to(tl.float32), mask=columns < width)
