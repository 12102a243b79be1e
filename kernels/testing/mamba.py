"""Cases for a Mamba-2 layer. A state's layout is the backend's, so only later steps read it back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import MambaHeads, StateSlots
from lockstep.kernels.testing.pages import Pages, Run
from lockstep.kernels.testing.recurrent import SLOTS
from lockstep.kernels.testing.rig import Mismatch, Results, Rig, require_same_bits


class Scene:
    """Sequences with fixed projections, which go through the convolution and the scan."""

    def __init__(self, rig: Rig, heads: MambaHeads, lengths: Sequence[int], taps: int = 4) -> None:
        self.rig, self.heads, self.pages = rig, heads, Pages(rig, lengths)
        self.rows = [rig.normal(length, heads.width + heads.channels + heads.count) for length in lengths]
        self.rows[0][1, -heads.count :] = torch.tensor([120.0, -120.0]).repeat(heads.count)[: heads.count]
        self.weight, self.bias = rig.normal(taps, heads.channels) / 2, rig.normal(heads.channels)
        self.rates = rig.normal(3, heads.count) - 1
        self.reset()

    def reset(self) -> None:
        heads, empty = self.heads, self.rig.ops.empty
        self.history = empty((SLOTS, len(self.weight) - 1, heads.channels), torch.float32).fill_(torch.nan)
        self.states = empty((SLOTS, heads.count, heads.state_dim * heads.dim), torch.float32).fill_(torch.nan)

    def step(self, runs: Sequence[Run], sources: Sequence[int], targets: Mapping[int, int], padding: int = 0) -> Tensor:
        """`targets` has a slot for some of the step's rows."""
        rig, heads, batch = self.rig, self.heads, self.pages.batch(runs, padding)
        rows = torch.cat([self.rows[s][start:stop] for s, start, stop in runs])
        gate, inputs, steps = rig.matrix(rows, padding).split([heads.width, heads.channels, heads.count], dim=1)
        written = [targets.get(row, 0) for row in range(len(rows))]
        slots = StateSlots(rig.indices(sources, 1), rig.indices(written, padding))
        xbc, out = rig.blank(*inputs.shape), rig.blank(*gate.shape)
        rig.ops.convolve(inputs, rig.put(self.weight), batch, slots, self.history, xbc, bias=rig.put(self.bias))
        rig.ops.selective_scan(xbc, gate, steps, rig.put(self.rates), heads, batch, slots, self.states, out)
        if not all(bool(pool[-1].isnan().all()) for pool in (self.history, self.states)):
            raise Mismatch("a slot that no token names was written")
        return out[: len(rows)]


def mixed_scan(rig: Rig, heads: MambaHeads, taps: int = 4) -> Results:
    """A later chunk, a first token, a decode and a fresh prompt."""
    scene = Scene(rig, heads, [21, 1, 3, 18], taps)
    scene.step([Run(0, 0, 11), Run(2, 0, 2)], [0, 0], {10: 2, 12: 1})
    runs = [Run(0, 11, 21), Run(1, 0, 1), Run(2, 2, 3), Run(3, 0, 18)]
    out = scene.step(runs, [2, 0, 1, 0], {9: 2, 10: 3, 11: 1}, padding=3)
    return {"after a large step": out[:10], "scanned": out[10:]}


def scan_by_chunks(rig: Rig, heads: MambaHeads, length: int) -> Results:
    """The same bits as one chunk, from a snapshot, a token at a time in place, and after a draft that was rejected."""
    scene = Scene(rig, heads, [length, 2])
    whole = scene.step([Run(0, 0, length)], [0], {length - 4: 1})
    require_same_bits("a snapshot", scene.step([Run(1, 0, 2), Run(0, length - 3, length)], [0, 1], {})[2:], whole[-3:])

    pieces = [scene.step([Run(0, 0, 13)], [0], {12: 2}, padding=1)]
    pieces += [scene.step([Run(0, token, token + 1)], [2], {0: 2}) for token in range(13, 17)]
    pieces.append(scene.step([Run(0, 17, 30)], [2], {12: 2}))
    right, scene.rows[0] = scene.rows[0], scene.rows[0].index_fill(0, torch.tensor(33), 1)
    pieces.append(scene.step([Run(0, 30, 34)], [2], {0: 2, 1: 1, 2: 3, 3: 4})[:3])
    scene.rows[0] = right
    for slot, start in ((2, 31), (1, 32)):
        require_same_bits("a draft's state", scene.step([Run(0, start, start + 2)], [slot], {}), whole[start:][:2])
    pieces.append(scene.step([Run(0, 33, length)], [3], {}))
    require_same_bits("chunking", torch.cat(pieces), whole)
    return {"scanned": whole}


def scan_by_heads(rig: Rig, heads: MambaHeads, start: int, stop: int) -> Results:
    """A rank that holds heads `start` to `stop` gives the bits of one that holds them all."""
    scene, runs = Scene(rig, heads, [18]), [Run(0, 0, 18)]
    whole = scene.step(runs, [0], {})

    groups = range(start // heads.group, (stop - 1) // heads.group + 1)
    b = heads.width + torch.arange(groups.start * heads.state_dim, groups.stop * heads.state_dim)
    columns = torch.arange(start * heads.dim, stop * heads.dim)
    channels = torch.cat([columns, b, b + heads.num_groups * heads.state_dim])
    kept = torch.cat([columns, heads.width + channels, heads.width + heads.channels + torch.arange(start, stop)])
    scene.heads = replace(heads, count=stop - start, num_groups=len(groups), offset=start % heads.group)
    scene.rows, scene.rates = [scene.rows[0][:, kept]], scene.rates[:, start:stop].contiguous()
    scene.weight, scene.bias = scene.weight[:, channels].contiguous(), scene.bias[channels]
    scene.reset()
    require_same_bits("splitting the heads", scene.step(runs, [0], {}), whole[..., columns.to(whole.device)])
    return {"scanned": whole}
