"""The ops that work on one row at a time, or move rows."""

import torch
from torch import Tensor

from lockstep.kernels.layouts import LEAST_LENGTH, Norm, NormKind, Pooling, Runs
from lockstep.kernels.ops import Ops
from lockstep.kernels.reference.shared import bounds_of, rms_norm, soft_cap
from lockstep.kernels.routing import Routing


class RowOps(Ops):
    def add_norm(
        self,
        x: Tensor,
        residual: Tensor,
        norm: Norm,
        out: Tensor,
        live: Tensor,
        first: bool = False,
        post: bool = False,
    ) -> None:
        n = int(live)
        residual[:n] = x[:n] if first else residual[:n] + x[:n]
        self.norm(residual, norm, out, live)
        if post:
            residual[:n] = out[:n]

    def norm(self, x: Tensor, norm: Norm, out: Tensor, live: Tensor, group: int | None = None) -> None:
        n = int(live)
        groups = x[:n].double().unflatten(1, (-1, group or x.shape[1]))
        if norm.kind == NormKind.LAYER:
            groups = groups - groups.mean(-1, keepdim=True)
        rows = (rms_norm(groups, norm.eps) if norm.kind else groups).flatten(1)
        out[:n] = rows * (1 if norm.weight is None else norm.weight) + (0 if norm.bias is None else norm.bias)

    def add(self, x: Tensor, y: Tensor, live: Tensor, scale: float = 1.0) -> None:
        n = int(live)
        x[:n] = x[:n].double() * scale + y[:n]

    def multiply(self, x: Tensor, y: Tensor, live: Tensor, sigmoid: bool = False) -> None:
        n = int(live)
        x[:n] *= (y[:n].sigmoid() if sigmoid else y[:n]).repeat_interleave(x.shape[1] // y.shape[1], 1)

    def rescale(self, x: Tensor, scale: float, live: Tensor, cap: float | None = None, hard: bool = False) -> None:
        n = int(live)
        scaled = x[:n].double() * scale
        x[:n] = scaled.clamp(-cap, cap) if cap and hard else soft_cap(scaled, cap)

    def clamp(self, x: Tensor, bounds: Tensor, out: Tensor, live: Tensor) -> None:
        n = int(live)
        out[:n] = x[:n].clamp(bounds[0], bounds[1])

    def normalize(self, x: Tensor, live: Tensor) -> None:
        n = int(live)
        x[:n] = torch.nn.functional.normalize(x[:n].double(), eps=LEAST_LENGTH)

    def pool(self, x: Tensor, runs: Runs, pooling: Pooling, out: Tensor, skips: Tensor | None = None) -> None:
        for run, (start, stop) in enumerate(bounds_of(runs)):
            skipped = 0 if skips is None else int(skips[run])
            rows = x[start + skipped : stop].double()
            out[run] = _pooled(rows, pooling, skipped) if len(rows) else 0

    def route(
        self,
        logits: Tensor,
        rule: Routing,
        expert_ids: Tensor,
        shares: Tensor,
        live: Tensor,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        n = int(live)
        weights = logits[:n].double().sigmoid() if rule.sigmoid else logits[:n].double().softmax(-1)
        ranks = (weights if bias is None else weights + bias).unflatten(1, (rule.groups, -1))
        places = (-ranks.topk(rule.group_top).values.sum(-1)).argsort(stable=True).argsort()
        ranks = ranks.where(places[..., None] < rule.kept_groups, -torch.inf).flatten(1)
        best = ranks.argsort(descending=True, stable=True)[:, : expert_ids.shape[1]]
        chosen = weights.gather(1, best)
        if rule.normalize:
            chosen = chosen / (chosen.sum(-1, keepdim=True) + rule.eps)
        expert_ids[:n], shares[:n] = best, (chosen if scales is None else chosen * scales[best]) * rule.scale

    def combine_experts(self, x: Tensor, shares: Tensor, out: Tensor, live: Tensor) -> None:
        n = int(live)
        out[:n] = (x[:n].double() * shares[:n, :, None]).sum(1)

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor, live: Tensor) -> None:
        n = int(live)
        out[:n] = x[rows[:n]]

    def put_rows(self, x: Tensor, rows: Tensor, out: Tensor, live: Tensor) -> None:
        n = int(live)
        out[rows[:n]] = x[:n]

    def place_rows(self, store: Tensor, rows: Tensor, out: Tensor, live: Tensor, add: bool = False) -> None:
        (named,) = rows[: int(live)].nonzero(as_tuple=True)
        out[named] = store[rows[named] - 1] + out[named] if add else store[rows[named] - 1]

    def mix_rows(self, x: Tensor, rows: Tensor, weights: Tensor, out: Tensor, live: Tensor, add: bool = False) -> None:
        n = int(live)
        out[:n] = (x[rows[:n]].double() * weights[:n, :, None]).sum(1) + (out[:n] if add else 0)

    def convolve_rows(self, x: Tensor, neighbours: Tensor, taps: Tensor, out: Tensor, live: Tensor) -> None:
        chosen = neighbours[: int(live)]
        out[: len(chosen)] = (x[chosen - 1].double() * taps).where(chosen[..., None] > 0, 0).sum(1)

    def patchify(
        self,
        pixels: Tensor,
        size: int,
        levels: Tensor,
        patches: Tensor,
        out: Tensor,
        live: Tensor,
        frames: int = 1,
        channels_last: bool = False,
    ) -> None:
        n = int(live)
        values = levels[torch.arange(3), pixels.long()]
        squares = values.unfold(0, size, size).unfold(1, size, size).flatten(0, 1)[patches[:n]]
        squares = squares[:, :, None].expand(n, 3, frames, size, size)
        out[:n] = (squares.movedim(1, -1) if channels_last else squares).flatten(1)


def _pooled(rows: Tensor, pooling: Pooling, skipped: int) -> Tensor:
    places = torch.arange(len(rows)).double() + skipped + 1
    return {
        Pooling.FIRST: rows[0],
        Pooling.LAST: rows[-1],
        Pooling.MEAN: rows.mean(0),
        Pooling.MAX: rows.amax(0),
        Pooling.MEAN_SQRT_LENGTH: rows.sum(0) / len(rows) ** 0.5,
        Pooling.WEIGHTED_MEAN: places @ rows / places.sum(),
    }[pooling]
