"""Cases for a recurrent layer. A state's layout is the backend's, so only later steps read it back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import DeltaHeads, StateSlots
from lockstep.kernels.testing.pages import Pages, Run
from lockstep.kernels.testing.rig import Mismatch, Results, Rig, require_same_bits

SLOTS = 6  # the last is never named


class Scene:
    """Sequences with fixed projections, which go through all of the layer's ops."""

    def __init__(self, rig: Rig, heads: DeltaHeads, lengths: Sequence[int], taps: int = 4) -> None:
        self.rig, self.heads, self.pages = rig, heads, Pages(rig, lengths)
        self.inputs = [rig.normal(length, heads.channels) for length in lengths]
        self.inputs[0][0] = 0  # only the epsilons keep this token finite
        self.gates = [rig.normal(length, 2, heads.value) * 2 for length in lengths]
        self.gates[0][1, 1] = torch.tensor([-120.0, 120.0]).repeat(heads.value)[: heads.value]
        self.weight, self.rates = rig.normal(taps, heads.channels) / 2, rig.normal(2, heads.value) - 1
        self.reset()

    def reset(self) -> None:
        heads, empty = self.heads, self.rig.ops.empty
        self.history = empty((SLOTS, len(self.weight) - 1, heads.channels), torch.float32).fill_(torch.nan)
        self.states = empty((SLOTS, heads.value, heads.key_dim * heads.value_dim), torch.float32).fill_(torch.nan)

    def step(self, runs: Sequence[Run], sources: Sequence[int], targets: Mapping[int, int], padding: int = 0) -> Tensor:
        """`targets` has a slot for some of the step's rows."""
        rig, heads, batch = self.rig, self.heads, self.pages.batch(runs, padding)

        def rows(of: list[Tensor], dtype: torch.dtype | None = None) -> Tensor:
            return rig.matrix(torch.cat([of[s][start:stop] for s, start, stop in runs]).flatten(1), padding, dtype)

        x, live = rows(self.inputs), sum(run.stop - run.start for run in runs)
        slots = StateSlots(rig.indices(sources, 1), rig.indices([targets.get(row, 0) for row in range(live)], padding))
        qkv, out = rig.blank(*x.shape), rig.blank(len(x), heads.value * heads.value_dim)
        rig.ops.convolve(x, rig.put(self.weight), batch, slots, self.history, qkv)
        gates = rows(self.gates, torch.float32)
        rig.ops.delta_rule(qkv, gates, rig.put(self.rates), heads, batch, slots, self.states, out)
        if not bool(self.history[-1].isnan().all() & self.states[-1].isnan().all()):
            raise Mismatch("a slot that no token names was written")
        return out[:live]


def mixed_recurrence(rig: Rig, heads: DeltaHeads, taps: int = 4) -> Results:
    """A later chunk, a first token, a decode and a fresh prompt."""
    scene = Scene(rig, heads, [7, 1, 3, 6], taps)
    scene.step([Run(0, 0, 4), Run(2, 0, 2)], [0, 0], {3: 2, 5: 1})
    runs = [Run(0, 4, 7), Run(1, 0, 1), Run(2, 2, 3), Run(3, 0, 6)]
    return {"read": scene.step(runs, [2, 0, 1, 0], {2: 2, 3: 3, 4: 1}, padding=3)}


def recurrence_by_chunks(rig: Rig, heads: DeltaHeads, length: int) -> Results:
    """The same bits as one chunk, in place as several, from a snapshot, and after a draft that was rejected."""
    scene = Scene(rig, heads, [length, 2])
    whole = scene.step([Run(0, 0, length)], [0], {length - 4: 1})
    require_same_bits("a snapshot", scene.step([Run(1, 0, 2), Run(0, length - 3, length)], [0, 1], {})[2:], whole[-3:])

    pieces = [scene.step([Run(0, 0, 1)], [0], {0: 2}), scene.step([Run(0, 1, 3)], [2], {1: 2}, padding=1)]
    right, scene.inputs[0] = scene.inputs[0], scene.inputs[0].index_fill(0, torch.tensor(5), 1)
    pieces.append(scene.step([Run(0, 3, 6)], [2], {0: 2, 1: 3, 2: 4})[:2])
    scene.inputs[0] = right
    pieces.append(scene.step([Run(0, 5, length)], [3], {}))
    require_same_bits("chunking", torch.cat(pieces), whole)
    return {"recurred": whole}


def recurrence_by_heads(rig: Rig, heads: DeltaHeads, start: int, stop: int) -> Results:
    """A rank that holds value heads `start` to `stop` gives the bits of one that holds them all."""
    scene, runs = Scene(rig, heads, [4]), [Run(0, 0, 4)]
    whole = scene.step(runs, [0], {})

    keys = range(start // heads.group, (stop - 1) // heads.group + 1)
    key_columns = torch.arange(keys.start * heads.key_dim, keys.stop * heads.key_dim)
    columns, width = torch.arange(start * heads.value_dim, stop * heads.value_dim), heads.key * heads.key_dim
    kept = torch.cat([key_columns, width + key_columns, 2 * width + columns])
    scene.heads = replace(heads, value=stop - start, key=len(keys), offset=start % heads.group)
    scene.inputs, scene.weight = [scene.inputs[0][:, kept]], scene.weight[:, kept].contiguous()
    scene.gates, scene.rates = [scene.gates[0][..., start:stop]], scene.rates[:, start:stop].contiguous()
    scene.reset()
    require_same_bits("splitting the heads", scene.step(runs, [0], {}), whole[..., columns.to(whole.device)])
    return {"recurred": whole}


def plain_convolution(rig: Rig, channels: int, taps: int, dilation: int = 1) -> Results:
    """Without silu: a whole run, and then its end again from a snapshot, after another sequence."""
    pages, inputs, weight = (
        Pages(rig, [14, 2]),
        [rig.normal(14, channels), rig.normal(2, channels)],
        rig.normal(taps, channels),
    )
    history = rig.ops.empty((SLOTS, (taps - 1) * dilation, channels), torch.float32).fill_(torch.nan)

    def step(runs: Sequence[Run], sources: Sequence[int], targets: Sequence[int]) -> Tensor:
        x = rig.matrix(torch.cat([inputs[s][start:stop] for s, start, stop in runs]), 1)
        slots, out = StateSlots(rig.indices(sources, 1), rig.indices(targets, 1)), rig.blank(*x.shape)
        rig.ops.convolve(x, rig.put(weight / 2), pages.batch(runs, 1), slots, history, out, False, dilation=dilation)
        return out[: len(targets)]

    whole = step([Run(0, 0, 14)], [0], [0] * 10 + [1, 0, 0, 0])
    require_same_bits("a snapshot", step([Run(1, 0, 2), Run(0, 11, 14)], [0, 1], [0] * 5)[2:], whole[11:])
    return {"convolved": whole}
