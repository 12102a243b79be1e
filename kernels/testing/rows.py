"""Cases for the ops that work on one row at a time. Each also runs its last row alone and demands the same bits."""

from collections.abc import Callable

import torch

from lockstep.kernels.layouts import Norm, NormKind
from lockstep.kernels.testing.rig import Results, Rig, require_same_bits

ROWS = 5
PADDING = 2


def norm(rig: Rig, width: int, first: bool = False, kind: str = "RMS", post: bool = False) -> Results:
    x, before, norm = rig.normal(ROWS, width), rig.normal(ROWS, width) * 4, _random_norm(rig, kind, width)
    x[0], before[0] = 0, 0  # only eps keeps this row finite

    def run(rows: slice, count: int) -> Results:
        out = rig.blank(count + PADDING, width)
        residual = rig.matrix(before[rows] * (torch.nan if first else 1), PADDING, torch.float32)
        rig.ops.add_norm(rig.matrix(x[rows], PADDING), residual, norm, out, rig.live(count), first, post)
        return {"normed": out[:count], "residual": residual[:count]}

    return together_and_alone(run)


def group_norm(rig: Rig, groups: int, width: int, kind: str) -> Results:
    """In place, and from a residual."""
    x, norm = rig.normal(ROWS, groups * width), _random_norm(rig, kind, groups * width)

    def run(rows: slice, count: int) -> Results:
        same, out, live = rig.matrix(x[rows], PADDING), rig.blank(count + PADDING, groups * width), rig.live(count)
        rig.ops.norm(same, norm, same, live, width)
        rig.ops.norm(rig.matrix(x[rows] + 3, PADDING, torch.float32), norm, out, live)
        return {"groups": same[:count], "whole": out[:count]}

    return together_and_alone(run)


def elementwise(rig: Rig, width: int) -> Results:
    x, y, column = rig.normal(ROWS, width) * 4, rig.normal(ROWS, width) * 2, rig.normal(ROWS, 1)

    def run(rows: slice, count: int) -> Results:
        ops, live = rig.ops, rig.live(count)
        results = {name: rig.matrix(x[rows], PADDING) for name in ("added", "gated", "by row", "scaled", "clamped")}
        results |= {name: rig.matrix(x[rows], PADDING, torch.float32) for name in ("multiplied", "capped", "summed")}
        others = rig.matrix(y[rows], PADDING)
        ops.add(results["added"], others, live, 0.3)
        ops.add(results["summed"], rig.matrix(y[rows], PADDING, torch.float32), live, -1.0)
        ops.multiply(results["multiplied"], others, live)
        ops.multiply(results["gated"], others, live, sigmoid=True)
        ops.multiply(results["by row"], rig.matrix(column[rows], PADDING, torch.float32), live, sigmoid=True)
        ops.rescale(results["scaled"], 1.7, live)
        ops.rescale(results["clamped"], 1.0, live, 2.0, hard=True)
        ops.rescale(results["capped"], 2.0, live, 5.0)
        return {name: result[:count] for name, result in results.items()}

    return together_and_alone(run)


def gated_by_head(rig: Rig, heads: int, dim: int) -> Results:
    x, gates = rig.normal(ROWS, heads * dim), rig.normal(ROWS, heads) * 2

    def run(rows: slice, count: int) -> Results:
        out = rig.matrix(x[rows], PADDING)
        rig.ops.multiply(out, rig.matrix(gates[rows], PADDING, torch.float32), rig.live(count), sigmoid=True)
        return {"gated": out[:count]}

    return together_and_alone(run)


def selection(rig: Rig, width: int) -> Results:
    results = {}
    for name, dtype in {"activations": None, "residuals": torch.float32}.items():
        x, out = rig.matrix(rig.normal(ROWS, width), dtype=dtype), rig.blank(3 + PADDING, width, dtype=dtype)
        rig.ops.take_rows(x, rig.indices([4, 0, 4], PADDING), out, rig.live(3))
        results[name] = out[:3]
    results["put"] = rig.matrix(rig.normal(ROWS, width))
    rig.ops.put_rows(
        rig.matrix(rig.normal(2, width), PADDING), rig.indices([4, 1], PADDING), results["put"], rig.live(2)
    )
    return results


def _random_norm(rig: Rig, kind: str, width: int) -> Norm:
    weight = None if kind == "NONE" else rig.put(rig.normal(width))
    return Norm(NormKind[kind], 1e-5, weight, rig.put(rig.normal(width)) if kind == "LAYER" else None)


def together_and_alone(run: Callable[[slice, int], Results]) -> Results:
    together = run(slice(None), ROWS)
    for name, alone in run(slice(-1, None), 1).items():
        require_same_bits(f"running a row of {name} alone", alone, together[name][-1:])
    return together
