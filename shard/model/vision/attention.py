"""A tower's attention, with rope on both axes of the grid, over the whole unit or within its windows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import Axes, Runs
from lockstep.kernels.testing import images
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.shard.model.blocks.bidirectional import Bidirectional, BidirectionalSpec
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.rope import Rope, fill_rotary_table
from lockstep.shard.model.step import Step
from lockstep.shard.model.vision.unit import Grid, grid_table

LINE, COLUMN = 0, 1


@dataclass(frozen=True)
class GridRope:
    """Each pair of dimensions turns with a patch's line or column, at one of an ordinary rope's frequencies."""

    rope: Rope
    dim: int  # of the ordinary one
    pairs: tuple[tuple[int, int], ...]  # the axis of each, and the index of its frequency
    parts: int = 1  # see `Ops.rope`

    def fill(self, table: Tensor) -> None:
        fill_rotary_table(self.rope, ordinary := torch.empty(len(table), self.dim))
        table.copy_(ordinary[:, [index + half for half in (0, self.dim // 2) for _, index in self.pairs]])


@dataclass(frozen=True, kw_only=True)
class GridAttentionSpec(BidirectionalSpec):
    """Its `attention` has no rope of its own."""

    rope: GridRope
    windowed: bool = False

    def build(self, b: Builder, residual: Residual) -> Bidirectional:
        b = replace(b, integer_attention=False) if self.windowed else b
        return GridAttention(self, b.within(self.attention.names.module), residual)


class GridAttention(Bidirectional):
    def __init__(self, spec: GridAttentionSpec, b: Builder, residual: Residual) -> None:
        super().__init__(spec, b, residual)
        self.rope, self.windowed = spec.rope, spec.windowed
        self.rotary = b.table(spec.rope, "positions", 2 * len(spec.rope.pairs), spec.rope.fill)
        axes = torch.tensor([axis for axis, _ in spec.rope.pairs])
        self.axes = b.table((spec.rope, "axes"), 1, len(axes), lambda table: table.view(torch.int32).copy_(axes))
        self.places = grid_table(b, "places", Grid.places, 2)
        b.needs.cases.append(accuracy(images.rotated_on_axes, self.heads.dim, spec.rope.parts))
        if spec.windowed:
            self.starts = grid_table(b, "window starts", _window_starts)
            self.count = grid_table(b, "windows", lambda grid: grid.windows().max()[None] + 1)

    def rotate(self, x: Tensor, step: Step) -> None:
        axes = Axes(self.places.value, self.axes.tensor.view(torch.int32)[0])
        interleaved = self.spec.attention.interleaved
        step.ops.rope(x, self.heads.dim, self.rotary.tensor, None, step.live, interleaved, axes, self.rope.parts)

    def runs(self, step: Step) -> Runs:
        return Runs(self.starts.value, self.count.value) if self.windowed else step.runs


def _window_starts(grid: Grid) -> Tensor:
    return torch.nn.functional.pad(grid.windows().bincount().cumsum(0) * grid.merge**2, (1, 0))
