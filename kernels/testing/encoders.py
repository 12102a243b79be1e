"""Cases for the ops of encoders and their heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from lockstep.kernels.layouts import Heads, Pooling, Runs
from lockstep.kernels.testing.attention import rotary_table
from lockstep.kernels.testing.rig import Mismatch, Results, Rig, require_same_bits
from lockstep.kernels.testing.rows import PADDING, ROWS, together_and_alone

LENGTHS = (3, 0, 150, 1, 64, 21)  # one is over two blocks of keys
BIAS_REACH = 20
INTEGER_TOLERANCE = 1e-3  # that of float16


@dataclass(frozen=True)
class EncoderShape:
    heads: Heads
    reach: int | None = None
    biased: bool = False
    scale: float | None = None
    integer: bool = False

    def __str__(self) -> str:
        heads = self.heads
        extras = (
            [f"reach{self.reach}"] * (self.reach is not None) + ["biased"] * self.biased + ["integer"] * self.integer
        )
        return "-".join([f"{heads.query}q{heads.kv}kv{heads.dim}", *extras, *["scaled"] * bool(self.scale)])


def attended(rig: Rig, layer: EncoderShape, lengths: Sequence[int] = LENGTHS) -> Results:
    inputs, bias = _inputs(rig, layer, lengths)
    return {"attention": torch.cat(_attend(rig, layer, inputs, bias))}


def attended_in_any_company(rig: Rig, layer: EncoderShape) -> Results:
    """Alone, and in the opposite order between inputs that are all NaN, which must stay so."""
    inputs, bias = _inputs(rig, layer, (70, 1, 19))
    together, spoiled = _attend(rig, layer, inputs, bias), inputs[-1][:5] * torch.nan
    before, *backwards, after = _attend(rig, layer, [spoiled, *inputs[::-1], spoiled], bias)
    if not torch.cat([before, after]).isnan().all():
        raise Mismatch("attention hid a NaN")
    for qkv, expected, moved in zip(inputs, together, backwards[::-1], strict=True):
        require_same_bits("attending alone", _attend(rig, layer, [qkv], bias)[0], expected)
        require_same_bits("attending in another order", moved, expected)
    return {"attention": torch.cat(together)}


def attended_at_the_limits(rig: Rig, layer: EncoderShape) -> Results:
    """Equal rows make the largest sums of codes. One faint key after another must add up, and zeros have no scale."""
    heads, ((equal, faint, zeros, wide), _) = layer.heads, _inputs(rig, layer, (130, 600, 3, 70))
    equal[:], zeros[:] = 3, 0
    faint[:, : heads.query + heads.kv] = 0
    faint[:, : heads.query, 0], faint[0, heads.query : -heads.kv, 0] = 1, round(6 * heads.dim**0.5)
    wide[:, -heads.kv :, 0] *= 2**10
    equal, faint, zeros, wide = _attend(rig, layer, [equal, faint, zeros, wide], None)
    narrow = wide.unflatten(1, (heads.query, heads.dim))[..., 1:]
    return {"equal": equal, "faint": faint, "zeros": zeros, "wide": wide, "beside a wide channel": narrow}


def attended_with_a_fault(rig: Rig, layer: EncoderShape) -> Results:
    """One number that is not finite, in a query, a key or a value, shows in the last row."""
    heads, ((qkv,), _) = layer.heads, _inputs(rig, layer, (70,))
    for row, head, number in ((69, 0, torch.nan), (3, heads.query, torch.nan), (66, -heads.kv, torch.inf)):
        spoiled = qkv.clone()
        spoiled[row, head, 1] = number
        if _attend(rig, layer, [spoiled], None)[0][-1, 1].isfinite():
            raise Mismatch(f"attention hid {number} in head {head}")
    return {}


def attended_by_heads(rig: Rig, layer: EncoderShape, first: int, stop: int) -> Results:
    """A rank that holds only these query heads."""
    heads, (inputs, bias) = layer.heads, _inputs(rig, layer, (70, 5))
    kv = range(first // heads.group, (stop - 1) // heads.group + 1)
    kept = [*range(first, stop), *(heads.query + h for h in kv), *(heads.query + heads.kv + h for h in kv)]
    own = replace(layer, heads=replace(heads, query=stop - first, kv=len(kv), offset=first % heads.group))
    part = torch.cat(_attend(rig, own, [qkv[:, kept] for qkv in inputs], None if bias is None else bias[first:stop]))
    whole = torch.cat(_attend(rig, layer, inputs, bias))
    require_same_bits("splitting the heads", part, whole[:, first * heads.dim : stop * heads.dim])
    return {"attention": part}


def rotated(rig: Rig, dim: int, rotary_dim: int, interleaved: bool = False) -> Results:
    x, rotary, positions = rig.normal(ROWS, 3 * dim), rotary_table(rig, 50, rotary_dim), rig.integers(50, ROWS)

    def run(rows: slice, count: int) -> Results:
        heads = rig.matrix(x[rows], PADDING)
        rig.ops.rope(heads, dim, rotary, rig.indices(positions[rows], PADDING), rig.live(count), interleaved)
        return {"rotated": heads[:count]}

    return together_and_alone(run)


def pooled(rig: Rig, width: int) -> Results:
    """Activations whole, and float32 rows but the first few of each run."""
    inputs, skips = [rig.normal(length, width) - 1 for length in (3, 0, 2, 1, 37)], [1, 0, 4, 0, 5]

    def run(rows: slice, count: int) -> Results:
        results, runs, x = {}, _runs(rig, inputs[rows]), torch.cat(inputs[rows])
        forms = {
            "whole": (rig.matrix(x, PADDING), None),
            "in part": (rig.matrix(x, PADDING, torch.float32), rig.indices(skips[rows], PADDING)),
        }
        for pooling in Pooling:
            for name, (matrix, skipped) in forms.items():
                out = rig.blank(count + PADDING, width, dtype=torch.float32)
                rig.ops.pool(matrix, runs, pooling, out, skipped)
                results[f"{pooling.name} {name}"] = out[:count]
        return results

    return together_and_alone(run)


def normalized(rig: Rig, width: int) -> Results:
    x = rig.normal(ROWS, width) * 3
    x[0] = 0

    def run(rows: slice, count: int) -> Results:
        matrix = rig.matrix(x[rows], PADDING, torch.float32)
        rig.ops.normalize(matrix, rig.live(count))
        return {"normalized": matrix[:count]}

    return together_and_alone(run)


def _inputs(rig: Rig, layer: EncoderShape, lengths: Sequence[int]) -> tuple[list[Tensor], Tensor | None]:
    heads = layer.heads
    bias = rig.normal(heads.query, 2 * BIAS_REACH + 1) * 2 if layer.biased else None
    return [rig.normal(length, heads.query + 2 * heads.kv, heads.dim) for length in lengths], bias


def _runs(rig: Rig, inputs: Sequence[Tensor]) -> Runs:
    return Runs(rig.indices([0, *accumulate(map(len, inputs))], PADDING), rig.live(len(inputs)))


def _attend(rig: Rig, layer: EncoderShape, inputs: list[Tensor], bias: Tensor | None) -> list[Tensor]:
    qkv, heads = rig.matrix(torch.cat(inputs).flatten(1), PADDING), layer.heads
    out, table = rig.blank(len(qkv), heads.query * heads.dim), None if bias is None else rig.put(bias)
    rig.ops.bidirectional_attention(qkv, heads, _runs(rig, inputs), out, layer.scale, layer.reach, table, layer.integer)
    return list(out[:-PADDING].split([len(each) for each in inputs]))
