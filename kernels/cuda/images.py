"""Kernels that bring a picture into a tower, and the tower's rows into a prompt. A program takes part of a row."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from lockstep.kernels.cuda.overlap import wait_for_inputs


@triton.jit(do_not_specialize=["pixels", "patches", "width"])
def patchify(
    pixels, levels, patches, out, live, width, out_stride,
    SIZE: tl.constexpr, FRAMES: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    PLANE: tl.constexpr = FRAMES * SIZE * SIZE
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        mask = columns < 3 * PLANE
        if CHANNELS_LAST:
            channels, places = columns % 3, columns // 3
        else:
            channels, places = columns // PLANE, columns % PLANE
        patch, across = tl.load(patches + row).to(tl.int64), width // SIZE
        y, x = patch // across * SIZE + places // SIZE % SIZE, patch % across * SIZE + places % SIZE
        level = tl.load(pixels + (y * width + x) * 3 + channels, mask=mask, other=0).to(tl.int32)
        tl.store(out + row * out_stride + columns, tl.load(levels + channels * 256 + level, mask=mask), mask=mask)


@triton.jit(do_not_specialize=["rows", "weights", "terms"])
def mix_rows(x, rows, weights, out, live, x_stride, out_stride, width, terms, ADD: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        targets, mask = out + row * out_stride + columns, columns < width
        total = tl.zeros((BLOCK,), tl.float32)
        for term in range(terms):
            source, weight = tl.load(rows + row * terms + term).to(tl.int64), tl.load(weights + row * terms + term)
            total += tl.load(x + source * x_stride + columns, mask=mask, other=0.0).to(tl.float32) * weight
        if ADD:
            total += tl.load(targets, mask=mask, other=0.0).to(tl.float32)
        tl.store(targets, total, mask=mask)


@triton.jit(do_not_specialize=["neighbours"])
def convolve_rows(x, neighbours, taps, out, live, x_stride, out_stride, width, TAPS: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        total, mask = tl.zeros((BLOCK,), tl.float32), columns < width
        for tap in range(TAPS):
            source = tl.load(neighbours + row * TAPS + tap).to(tl.int64) - 1
            values = tl.load(x + source * x_stride + columns, mask=mask & (source >= 0), other=0.0).to(tl.float32)
            total = tl.fma(values, tl.load(taps + tap * width + columns, mask=mask, other=0.0), total)
        tl.store(out + row * out_stride + columns, total, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def place_rows(store, rows, out, live, store_stride, out_stride, width, ADD: tl.constexpr, BLOCK: tl.constexpr):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    source = tl.load(rows + row, mask=row < tl.load(live), other=0).to(tl.int64) - 1
    if source >= 0:
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        targets, mask = out + row * out_stride + columns, columns < width
        values = tl.load(store + source * store_stride + columns, mask=mask, other=0.0).to(tl.float32)
        if ADD:
            values += tl.load(targets, mask=mask, other=0.0).to(tl.float32)
        tl.store(targets, values, mask=mask)
