"""Cases for the ops that work on one row at a time. Each also runs its last row alone and demands the same bits."""

from collections.abc import Callable

import torch

from lockstep.kernels.testing.rig import Results, Rig, require_same_bits

ROWS = 5
PADDING = 2


def norm(rig: Rig, width: int, first: bool = False) -> Results:
    x, before, weight = rig.normal(ROWS, width), rig.normal(ROWS, width) * 4, rig.put(rig.normal(width))
    x[0], before[0] = 0, 0  # only eps keeps this row finite

    def run(rows: slice, count: int) -> Results:
        out = rig.blank(count + PADDING, width)
        residual = rig.matrix(before[rows] * (torch.nan if first else 1), PADDING, torch.float32)
        rig.ops.add_rms_norm(rig.matrix(x[rows], PADDING), residual, weight, 1e-5, out, rig.live(count), first)
        return {"normed": out[:count], "residual": residual[:count]}

    return _together_and_alone(run)


def routing(rig: Rig, experts: int, k: int, normalize: bool) -> Results:
    logits = rig.normal(ROWS, experts)
    logits[0], logits[1], logits[2] = 0, logits[1].round(), logits[2] + 200  # ties, and an exp that would overflow

    def run(rows: slice, count: int) -> Results:
        ids, shares = rig.indices(torch.full((count, k), -1), PADDING), rig.put(torch.zeros(count + PADDING, k))
        rig.ops.route(rig.matrix(logits[rows], PADDING, torch.float32), normalize, ids, shares, rig.live(count))
        return {"experts": ids[:count], "shares": shares[:count]}

    return _together_and_alone(run)


def combination(rig: Rig, k: int, width: int) -> Results:
    x, shares = rig.normal(ROWS, k, width), rig.normal(ROWS, k).abs()

    def run(rows: slice, count: int) -> Results:
        out, padded = rig.blank(count + PADDING, width), torch.cat([shares[rows], torch.full((PADDING, k), torch.nan)])
        rig.ops.combine_experts(rig.matrix(x[rows], PADDING), rig.put(padded), out, rig.live(count))
        return {"combined": out[:count]}

    return _together_and_alone(run)


def selection(rig: Rig, width: int) -> Results:
    results = {}
    for name, dtype in {"activations": None, "residuals": torch.float32}.items():
        x, out = rig.matrix(rig.normal(ROWS, width), dtype=dtype), rig.blank(3 + PADDING, width, dtype=dtype)
        rig.ops.take_rows(x, rig.indices([4, 0, 4], PADDING), out, rig.live(3))
        results[name] = out[:3]
    return results


def _together_and_alone(run: Callable[[slice, int], Results]) -> Results:
    together = run(slice(None), ROWS)
    for name, alone in run(slice(-1, None), 1).items():
        require_same_bits(f"running a row of {name} alone", alone, together[name][-1:])
    return together
