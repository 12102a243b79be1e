"""Cases for the ops that only models with a vision tower call."""

import torch

from lockstep.kernels.layouts import Activation, Axes
from lockstep.kernels.testing.attention import rotary_table
from lockstep.kernels.testing.rig import Mismatch, Results, Rig, require_same_bits
from lockstep.kernels.testing.rows import PADDING, ROWS, together_and_alone

_KINDS = {"activations": None, "float32": torch.float32}


def patches(rig: Rig, size: int, frames: int = 1, channels_last: bool = False) -> Results:
    """Of a picture of 2 by 3 patches, with a rim that belongs to none."""
    pixels = rig.put(rig.integers(256, 2 * size + size // 2, 3 * size + size // 3, 3).byte())
    levels, order = rig.put(rig.normal(3, 256)), torch.tensor([5, 0, 3, 2, 4])

    def run(rows: slice, count: int) -> Results:
        out, chosen = rig.blank(count + PADDING, 3 * frames * size * size), rig.indices(order[rows], PADDING)
        rig.ops.patchify(pixels, size, levels, chosen, out, rig.live(count), frames, channels_last)
        return {"patches": out[:count]}

    return together_and_alone(run)


def mixed(rig: Rig, terms: int, width: int) -> Results:
    table, before = rig.normal(11, width), rig.normal(ROWS, width)
    chosen, weights = rig.integers(len(table), ROWS, terms), rig.normal(ROWS + PADDING, terms)

    def run(rows: slice, count: int) -> Results:
        results: Results = {}
        live = rig.live(count)
        recipe = rig.indices(chosen[rows], PADDING), rig.put(torch.cat([weights[:ROWS][rows], weights[ROWS:]]))
        for name, dtype in _KINDS.items():
            written, summed = rig.blank(count + PADDING, width), rig.matrix(before[rows], PADDING, dtype)
            rig.ops.mix_rows(rig.matrix(table, dtype=dtype), *recipe, written, live)
            rig.ops.mix_rows(rig.matrix(table, dtype=torch.float32), *recipe, summed, live, add=True)
            results |= {f"from {name}": written[:count], f"added to {name}": summed[:count]}
        return results

    return together_and_alone(run)


def convolved(rig: Rig, num_taps: int, width: int) -> Results:
    x, taps = rig.matrix(rig.normal(6, width)), rig.put(rig.normal(num_taps, width))
    neighbours = rig.integers(len(x) + 1, ROWS, num_taps)
    neighbours[0] = 0

    def run(rows: slice, count: int) -> Results:
        out = rig.blank(count + PADDING, width)
        rig.ops.convolve_rows(x, rig.indices(neighbours[rows], PADDING), taps, out, rig.live(count))
        return {"convolved": out[:count]}

    return together_and_alone(run)


def placed(rig: Rig, width: int) -> Results:
    store, before, results = rig.matrix(rig.normal(7, width)), rig.normal(ROWS, width), {}
    before[:, 0] = -0.0  # adding a zero would change it
    chosen, text = rig.indices([0, 7, 1, 0, 7], PADDING), [0, 3]
    for name, dtype in _KINDS.items():
        for add in (False, True):
            out = rig.matrix(before, PADDING, dtype)
            rig.ops.place_rows(store, chosen, out, rig.live(ROWS), add)
            require_same_bits("placing other rows", out[text].float(), before[text])
            results[f"{'added to' if add else 'in'} {name}"] = out[:ROWS]
    return results


def rotated_on_axes(rig: Rig, dim: int, parts: int = 1) -> Results:
    """The first half of the pairs by a patch's row, and the second by its column."""
    x, rotary, places = rig.normal(ROWS, 3 * dim), rotary_table(rig, 50, dim), rig.integers(50, ROWS, 2)
    of_pairs = rig.indices(torch.arange(dim // 2) >= dim // 4)

    def run(rows: slice, count: int) -> Results:
        heads, axes = rig.matrix(x[rows], PADDING), Axes(rig.indices(places[rows], PADDING), of_pairs)
        rig.ops.rope(heads, dim, rotary, None, rig.live(count), axes=axes, parts=parts)
        return {"rotated": heads[:count]}

    return together_and_alone(run)


def clamped(rig: Rig, width: int) -> Results:
    x, bounds = rig.normal(ROWS, width) * 2, rig.normal(2, width).sort(0).values
    bounds[0, ::3], bounds[1, ::4], x[ROWS - 1] = -torch.inf, torch.inf, torch.nan
    same, out, live = rig.matrix(x, PADDING), rig.blank(ROWS + PADDING, width), rig.live(ROWS)
    rig.ops.clamp(same, rig.put(bounds), out, live)
    rig.ops.clamp(same, rig.put(bounds), same, live)
    if not out[ROWS - 1].isnan().all():
        raise Mismatch("clamping hid a NaN")
    return {"copied": out[: ROWS - 1], "in place": same[: ROWS - 1]}


def activated(rig: Rig, activation: str, width: int) -> Results:
    kind, x, up = Activation[activation], rig.normal(ROWS, width) * 4, rig.normal(ROWS, width) * 4

    def run(rows: slice, count: int) -> Results:
        gate = rig.matrix(x[rows], PADDING)
        rig.ops.activate(gate, kind, rig.live(count), rig.matrix(up[rows], PADDING) if kind.gated else None)
        return {"activated": gate[:count]}

    return together_and_alone(run)
