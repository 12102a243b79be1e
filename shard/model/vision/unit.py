"""What a tower's blocks are told of a unit: a tile, or a whole image."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.step import Step


@dataclass(frozen=True)
class Grid:
    """A unit's size in patches. Each square of `merge` by `merge` gives one row, and its patches run together."""

    height: int
    width: int
    merge: int
    window: int | None = None  # in squares. The squares of each window of that side run together too

    @property
    def num_patches(self) -> int:
        return self.height * self.width

    @property
    def num_rows(self) -> int:
        return self.num_patches // self.merge**2

    def rows(self) -> Tensor:
        """The squares' numbers, counted line by line, in the order in which the tower takes them."""
        return self.windows().argsort(stable=True)

    def windows(self) -> Tensor:
        """The window of each square. Those at the bottom and on the right may be smaller."""
        down, across = self.height // self.merge, self.width // self.merge
        side = self.window or max(down, across)
        return (torch.arange(down)[:, None] // side * -(-across // side) + torch.arange(across) // side).flatten()

    def places(self) -> Tensor:
        """[patches, 2]: the line and the column of each patch, in the tower's order."""
        rows, inner, across = self.rows()[:, None], torch.arange(self.merge**2), self.width // self.merge
        lines = rows // across * self.merge + inner // self.merge
        columns = rows % across * self.merge + inner % self.merge
        return torch.stack([lines.flatten(), columns.flatten()], dim=1)

    def numbers(self) -> Tensor:
        """Of the patches, counted line by line, in the tower's order."""
        lines, columns = self.places().unbind(1)
        return lines * self.width + columns


@dataclass(frozen=True)
class Unit:
    grid: Grid
    pixels: Tensor  # uint8 [height, width, 3]
    patches: Step  # a pass over its patches, as one run. Their numbers are its token ids
    rows: Step  # a pass over its merged rows


@dataclass(eq=False)
class GridTable:
    """Values that follow from a unit's grid. The host computes them before its first stage."""

    buffer: Buffer
    compute: Callable[[Grid], Tensor]
    value: Tensor = field(init=False)  # on the device

    def prepare(self, grid: Grid) -> tuple[Tensor, Tensor]:
        """The values, and `value` for them to be copied to."""
        values = self.compute(grid)
        self.value = self.buffer.tensor.view(-1)[: values.numel()].view(values.shape)
        return values, self.value


def grid_table(
    b: Builder, key: Hashable, compute: Callable[[Grid], Tensor], *row: int, dtype: torch.dtype = torch.int32
) -> GridTable:
    """`compute` gives up to one entry more than the unit has patches, each within `row`. Equal keys share a table."""

    def declare() -> GridTable:
        b.scopes[0].buffers.append(buffer := Buffer("positions", row, dtype))
        return GridTable(buffer, compute)

    return b.shared((GridTable, key), declare)
