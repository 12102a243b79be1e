"""The scan of a Mamba-2 layer. One compiled kernel steps through the tokens in every phase."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked, assignment"

import triton
import triton.language as tl

from lockstep.kernels.cuda.overlap import wait_for_inputs


@triton.jit
def _softplus(x):
    """Steps are small, and there the logarithm's own error would show, so its series stands in."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, small * (1 - small * (0.5 - small * (1 / 3))), tl.log(1 + small))


@triton.jit
def _load_token(x, b, c, gate, steps, targets, token, xbc_stride, gate_stride, steps_stride, row_mask, column_mask):
    token = token.to(tl.int64)
    return (
        tl.load(x + token * xbc_stride, mask=column_mask, other=0.0),
        tl.load(b + token * xbc_stride, mask=row_mask, other=0.0),
        tl.load(c + token * xbc_stride, mask=row_mask, other=0.0),
        tl.load(gate + token * gate_stride, mask=column_mask, other=0.0),
        tl.load(steps + token * steps_stride),
        tl.load(targets + token),
    )


# What follows the shard count could otherwise choose the order of the sums.
@triton.jit(
    do_not_specialize=[
        *("xbc", "gate", "steps", "out", "xbc_stride", "gate_stride", "steps_stride", "out_stride"),
        *("heads", "num_groups", "offset"),
    ]
)
def selective_scan(
    xbc, gate, steps, rates, query_starts, num_sequences, sources, targets, states, out,
    xbc_stride, gate_stride, steps_stride, out_stride, heads, num_groups, offset, min_step, max_step,
    GROUP: tl.constexpr, DIM: tl.constexpr, STATE_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program keeps some columns of one head's [STATE_DIM, DIM] state in registers, for one sequence."""
    wait_for_inputs()
    sequence, head = tl.program_id(2), tl.program_id(1)
    if sequence < tl.load(num_sequences):
        rows, columns = tl.arange(0, ROWS)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        row_mask, column_mask, places = rows < STATE_DIM, columns < DIM, head * DIM + columns
        cells, slot_size = states + (head * STATE_DIM + rows) * DIM + columns, heads * (STATE_DIM * DIM)
        source = tl.load(sources + sequence).to(tl.int64)
        state = tl.load(cells + (source - 1) * slot_size, mask=row_mask & column_mask & (source > 0), other=0.0)
        rate, bias = tl.exp(tl.load(rates + head)), tl.load(rates + heads + head)
        skip = tl.load(rates + 2 * heads + head)

        bs = xbc + heads * DIM + (head + offset) // GROUP * STATE_DIM + rows
        inputs = xbc + places, bs, bs + num_groups * STATE_DIM, gate + places, steps + head, targets
        layout = xbc_stride, gate_stride, steps_stride, row_mask, column_mask
        first, stop = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        ahead = _load_token(*inputs, first, *layout)
        for token in range(first, stop):
            x, b, c, z, step, target = ahead
            # Each token waits for the one before, so nothing else would hide the loads.
            ahead = _load_token(*inputs, tl.minimum(token + 1, stop - 1), *layout)
            x, z = x.to(tl.float32), z.to(tl.float32)
            step = tl.minimum(tl.maximum(_softplus(step.to(tl.float32) + bias), min_step), max_step)
            state = tl.fma(state, tl.exp(-rate * step), b.to(tl.float32) * (x * step))
            read = (tl.sum(state * c.to(tl.float32), 0, keep_dims=True) + x * skip) * (z * tl.sigmoid(z))
            tl.store(out + token * out_stride.to(tl.int64) + places, read, mask=column_mask)
            if target > 0:
                tl.store(cells + (target.to(tl.int64) - 1) * slot_size, state, mask=row_mask & column_mask)
