"""The scan of a Mamba-2 layer in bfloat16, on tensor cores.

Tokens go in tiles that start at multiples of SCAN_TILE in their sequence, wherever a step starts. A slot has the state
at the last such position, and the inputs of the tokens since. A step that starts within a tile computes that tile
again with its own tokens added, so a token meets the same arithmetic in every phase.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked, assignment"

import math

import triton
import triton.language as tl

from lockstep.kernels import layouts
from lockstep.kernels.cuda.mamba import step_size
from lockstep.kernels.cuda.overlap import release_successor, wait_for_predecessor

TILE = tl.constexpr(layouts.SCAN_TILE)
LOG2_E = tl.constexpr(math.log2(math.e))
SEARCHED = tl.constexpr(1024)
# Rates of decay are summed as integers, in which order does not matter and differences are exact.
MAX_RATE = tl.constexpr(31.0)
RATE_UNITS = tl.constexpr(2.0**26 / layouts.SCAN_TILE)


@triton.jit
def _next_saved(targets, start, stop):
    """The first token from `start` on whose state is kept, or `stop`."""
    found = stop
    while start < found:
        tokens = start + tl.arange(0, SEARCHED)
        found = tl.min(tl.where(tl.load(targets + tokens, mask=tokens < stop, other=0) > 0, tokens, stop))
        start += SEARCHED
    return found


@triton.jit
def _rows(start, fresh, stride, kept, first, least, stop, RECENT_ROW: tl.constexpr):
    """Where a tile's rows are, and which of them exist. Those before the run were kept by an earlier step."""
    places = tl.arange(0, TILE)
    tokens = start + places
    rows = tl.where(tokens < first, kept + places * RECENT_ROW, fresh + tokens.to(tl.int64) * stride)
    return rows, (tokens >= least) & (tokens < stop)


@triton.jit
def _load_tile(start, source, run, WIDTH: tl.constexpr, PADDED: tl.constexpr, RECENT_ROW: tl.constexpr):
    rows, exist = _rows(start, *source, *run, RECENT_ROW)
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + columns, mask=exist[:, None] & (columns < WIDTH), other=0.0)


@triton.jit
def _load_steps(start, source, run, RECENT_ROW: tl.constexpr):
    rows, exist = _rows(start, *source, *run, RECENT_ROW)
    return tl.load(rows, mask=exist, other=0.0)


@triton.jit(do_not_specialize=["steps", "steps_stride", "heads", "num_groups", "offset"])
def scan_tiles(
    xbc, gate, steps, rates, positions, query_starts, num_sequences, sources, targets, states, recent, out,
    xbc_stride, gate_stride, steps_stride, out_stride, heads, num_groups, offset, min_step, max_step,
    GROUP: tl.constexpr, DIM: tl.constexpr, STATE_DIM: tl.constexpr, RECENT_ROW: tl.constexpr,
    DIMS: tl.constexpr, STATE_DIMS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program keeps one head's [DIM, STATE_DIM] state in registers, for one sequence."""
    release_successor()
    head, sequence = tl.program_id(0), tl.program_id(1)
    live = sequence < tl.load(num_sequences)
    first = tl.load(query_starts + sequence, mask=live, other=0)
    stop = tl.load(query_starts + sequence + 1, mask=live, other=0)
    source = tl.load(sources + sequence, mask=live, other=0).to(tl.int64)
    origin = first - tl.load(positions + first, mask=first < stop, other=0) % TILE
    saved = _next_saved(targets, first, stop)
    rate, bias, skip = tl.exp(tl.load(rates + head)), tl.load(rates + heads + head), tl.load(rates + 2 * heads + head)
    wait_for_predecessor()
    if first < stop:
        places, dims, state_dims = tl.arange(0, TILE), tl.arange(0, DIMS), tl.arange(0, STATE_DIMS)
        cells = dims[:, None] * STATE_DIM + state_dims[None, :]
        cell_mask = (dims[:, None] < DIM) & (state_dims[None, :] < STATE_DIM)
        entry = (source - 1) * heads + head
        state = tl.load(states + entry * (DIM * STATE_DIM) + cells, mask=cell_mask & (source > 0), other=0.0)

        kept, least = recent + entry * ((TILE - 1) * RECENT_ROW), tl.where(source > 0, origin, first)
        first_b = xbc + heads * DIM + (head + offset) // GROUP * STATE_DIM
        xs, bs = (xbc + head * DIM, xbc_stride, kept), (first_b, xbc_stride, kept + DIM)
        logits, run = (steps + head, steps_stride, kept + DIM + STATE_DIM), (first, least, stop)
        done = origin
        while done < stop:
            # A state that is kept goes up to the last whole tile. After the last one that is, the rest is computed.
            end = tl.where(saved < stop, saved + 1 - (saved + 1 - origin) % TILE, stop)
            ahead = _load_steps(done, logits, run, RECENT_ROW)
            for start in tl.range(done, end, TILE, num_stages=STAGES):
                tokens = (start + places[:, None]).to(tl.int64)
                own = (tokens >= first) & (tokens < stop)
                x = _load_tile(start, xs, run, DIM, DIMS, RECENT_ROW)
                b = _load_tile(start, bs, run, STATE_DIM, STATE_DIMS, RECENT_ROW)
                cs = first_b + num_groups * STATE_DIM + tokens * xbc_stride + state_dims[None, :]
                c = tl.load(cs, mask=own & (state_dims[None, :] < STATE_DIM), other=0.0)
                columns, written = head * DIM + dims[None, :], own & (dims[None, :] < DIM)
                z = tl.load(gate + tokens * gate_stride + columns, mask=written, other=0.0).to(tl.float32)

                step = step_size(ahead, bias, min_step, max_step)
                ahead = _load_steps(start + TILE, logits, run, RECENT_ROW)
                lost = (tl.minimum(rate * step, MAX_RATE) * RATE_UNITS + 0.5).to(tl.int32)
                read, state = _advance(state, tl.trans(x), b, tl.trans(c), step, lost, skip)
                tl.store(out + tokens * out_stride + columns, tl.trans(read) * (z * tl.sigmoid(z)), mask=written)
            done = end
            if saved < stop:
                target = tl.load(targets + saved).to(tl.int64)
                later, held = (target - 1) * heads + head, (first, least, saved + 1)
                kept_x = _load_tile(done, xs, held, DIM, DIMS, RECENT_ROW)
                kept_b = _load_tile(done, bs, held, STATE_DIM, STATE_DIMS, RECENT_ROW)
                kept_logits = _load_steps(done, logits, held, RECENT_ROW)
                tl.debug_barrier()  # the slot that is written may be the one that other threads read
                rows, is_held = recent + (later * (TILE - 1) + places) * RECENT_ROW, done + places <= saved
                tl.store(rows[:, None] + dims[None, :], kept_x, mask=is_held[:, None] & (dims[None, :] < DIM))
                b_mask = is_held[:, None] & (state_dims[None, :] < STATE_DIM)
                tl.store(rows[:, None] + DIM + state_dims[None, :], kept_b, mask=b_mask)
                tl.store(rows + DIM + STATE_DIM, kept_logits, mask=is_held)
                if (target != source) | (done > origin):
                    tl.store(states + later * (DIM * STATE_DIM) + cells, state, mask=cell_mask)
                saved = _next_saved(targets, saved + 1, stop)


@triton.jit
def _advance(state, x, b, c, step, lost, skip):
    """What a tile's tokens read, and the state after them. Only `b` has its tokens along its first dimension."""
    writers, readers = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    so_far, total = tl.cumsum(lost, 0), tl.sum(lost, 0)
    weights = tl.dot(b, c) * (_decay(so_far[None, :] - so_far[:, None]) * step[:, None])
    weights = tl.where(writers <= readers, weights + tl.where(writers == readers, skip, 0.0), 0.0)
    read = tl.dot(state.to(c.dtype), c) * _decay(so_far)[None, :]
    read = tl.dot(x, weights.to(x.dtype), read)
    written = x.to(tl.float32) * (_decay(total - so_far) * step)[None, :]
    return read, tl.dot(written.to(b.dtype), b, state * _decay(total))


@triton.jit
def _decay(lost):
    return tl.exp2(lost.to(tl.float32) * (-LOG2_E / RATE_UNITS))
