"""The kernels of a recurrent layer. One compiled kernel steps through the tokens in every phase."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked, assignment"

import triton
import triton.language as tl

from lockstep.kernels.cuda.overlap import wait_for_inputs


@triton.jit
def _inputs(x, earlier, x_stride, channels, first, places, mask, has_earlier, ROW: tl.constexpr, WINDOW: tl.constexpr):
    """What one row of the window is at those places of a run: a row of `x`, or one from before the run."""
    rows = places + (ROW - WINDOW + 1)
    own = tl.load(x + (first + rows).to(tl.int64) * x_stride, mask=mask & (rows >= 0), other=0.0)
    old = tl.load(earlier + (places + ROW) * channels, mask=mask & (rows < 0) & has_earlier, other=0.0)
    return tl.where(rows >= 0, own.to(tl.float32), old)


@triton.jit
def convolve(
    x, weight, bias, query_starts, num_sequences, sources, targets, history, out, x_stride, out_stride, channels,
    WINDOW: tl.constexpr, DILATION: tl.constexpr, SILU: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes some channels of one sequence. Only its first tile of tokens reads the history."""
    wait_for_inputs()
    sequence, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if sequence < tl.load(num_sequences):
        first, source = tl.load(query_starts + sequence), tl.load(sources + sequence).to(tl.int64)
        run = tl.load(query_starts + sequence + 1) - first
        earlier = history + (source - 1) * (WINDOW - 1) * channels + columns
        for start in range(0, run, TOKENS):
            places = start + tl.arange(0, TOKENS)[:, None]
            mask = (places < run) & (columns < channels)
            total, seen = tl.zeros((TOKENS, COLUMNS), tl.float32), ()
            for row in tl.static_range(WINDOW):
                inputs = _inputs(x + columns, earlier, x_stride, channels, first, places, mask, source > 0, row, WINDOW)
                if row % DILATION == 0:
                    taps = weight + row // DILATION * channels + columns
                    total += inputs * tl.load(taps, mask=columns < channels, other=0.0)
                seen = seen + (inputs,)  # noqa: RUF005 (Triton has no starred expressions)
            if bias is not None:
                total += tl.load(bias + columns, mask=columns < channels, other=0.0)
            if SILU:
                total = total * tl.sigmoid(total)
            tl.store(out + (first + places).to(tl.int64) * out_stride + columns, total, mask=mask)

            target = tl.load(targets + first + places, mask=places < run, other=0).to(tl.int64)
            later = history + (target - 1) * (WINDOW - 1) * channels + columns
            tl.debug_barrier()  # the slot that is written may be the one that other threads read
            for row in tl.static_range(1, WINDOW):
                tl.store(later + (row - 1) * channels, seen[row], mask=mask & (target > 0))


@triton.jit
def _load_token(query, key, value, strength, step, targets, token, qkv_stride, gates_stride, key_mask, value_mask):
    row, gates_row = token.to(tl.int64) * qkv_stride, token.to(tl.int64) * gates_stride
    return (
        tl.load(query + row, mask=key_mask, other=0.0),
        tl.load(key + row, mask=key_mask, other=0.0),
        tl.load(value + row, mask=value_mask, other=0.0),
        tl.load(strength + gates_row),
        tl.load(step + gates_row),
        tl.load(targets + token),
    )


# What follows the shard count could otherwise choose the order of the sums.
@triton.jit(
    do_not_specialize=[
        "qkv",
        "gates",
        "out",
        "qkv_stride",
        "gates_stride",
        "out_stride",
        "heads",
        "key_heads",
        "offset",
    ]
)
def delta_rule(
    qkv, gates, rates, query_starts, num_sequences, sources, targets, states, out,
    qkv_stride, gates_stride, out_stride, heads, key_heads, offset,
    GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """A program keeps some columns of one head's [KEY_DIM, VALUE_DIM] state in registers, for one sequence."""
    wait_for_inputs()
    sequence, head = tl.program_id(2), tl.program_id(1)
    if sequence < tl.load(num_sequences):
        rows, columns = tl.arange(0, KEYS)[:, None], tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
        key_mask, value_mask = rows < KEY_DIM, columns < VALUE_DIM
        cells, slot_size = states + (head * KEY_DIM + rows) * VALUE_DIM + columns, heads * (KEY_DIM * VALUE_DIM)
        source = tl.load(sources + sequence).to(tl.int64)
        state = tl.load(cells + (source - 1) * slot_size, mask=key_mask & value_mask & (source > 0), other=0.0)
        rate, bias = tl.exp(tl.load(rates + head)), tl.load(rates + heads + head)

        queries = qkv + (head + offset) // GROUP * KEY_DIM + rows
        values = qkv + 2 * key_heads * KEY_DIM + head * VALUE_DIM + columns
        inputs = queries, queries + key_heads * KEY_DIM, values, gates + head, gates + heads + head, targets
        first, stop = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        ahead = _load_token(*inputs, first, qkv_stride, gates_stride, key_mask, value_mask)
        for token in range(first, stop):
            query, key, value, strength, step, target = ahead
            # Each token waits for the one before, so nothing else would hide the loads.
            ahead = _load_token(
                *inputs, tl.minimum(token + 1, stop - 1), qkv_stride, gates_stride, key_mask, value_mask
            )
            query, key, step = query.to(tl.float32), key.to(tl.float32), step + bias
            query_scale = tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
            key_scale = tl.rsqrt(tl.sum(key * key) + 1e-6)

            state *= tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
            recalled = tl.sum(state * key, 0, keep_dims=True) * key_scale
            state += key * ((value.to(tl.float32) - recalled) * (tl.sigmoid(strength) * key_scale))
            read = tl.sum(state * query, 0, keep_dims=True) * query_scale
            tl.store(out + token * out_stride.to(tl.int64) + head * VALUE_DIM + columns, read, mask=value_mask)
            if target > 0:
                tl.store(cells + (target.to(tl.int64) - 1) * slot_size, state, mask=key_mask & value_mask)
