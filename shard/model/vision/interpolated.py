"""Positions for a unit of any size, from a square table that is stretched over its grid."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.kernels.testing import images
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.vision.stem import Convolution, ConvolutionSpec
from lockstep.shard.model.vision.tower import TowerSpec
from lockstep.shard.model.vision.unit import Grid, Unit, grid_table


@dataclass(frozen=True, kw_only=True)
class InterpolatedPositionsSpec(ConvolutionSpec):
    """Bilinear, with the table's corners on the grid's."""

    table: str = field(compare=False)
    side: int

    @property
    def most_terms(self) -> int:
        return 4

    def neighbours(self, grid: Grid) -> Tensor:
        """[patches, terms]: the table's rows around each patch."""
        before = _in_table(self.side, grid).floor().long()
        lines, columns = torch.stack([before, (before + 1).clamp(max=self.side - 1)], dim=2).unbind(1)
        return (lines[:, :, None] * self.side + columns[:, None, :]).flatten(1)

    def weights(self, grid: Grid) -> Tensor:
        beyond = _in_table(self.side, grid).frac()
        lines, columns = torch.stack([1 - beyond, beyond], dim=2).unbind(1)
        return (lines[:, :, None] * columns[:, None, :]).flatten(1)

    def build(self, tower: TowerSpec, b: Builder, residual: Residual) -> Convolution:
        return InterpolatedPositions(self, tower, b, residual)


class AntialiasedPositionsSpec(InterpolatedPositionsSpec):
    """As a picture is resized: edges lie on edges, and along an axis that shrinks, a patch averages more rows."""

    @property
    def most_terms(self) -> int:
        return self.side**2

    def neighbours(self, grid: Grid) -> Tensor:
        (lines, _), (columns, _) = self._filters(grid)
        return (lines[:, :, None] * self.side + columns[:, None, :]).flatten(1)

    def weights(self, grid: Grid) -> Tensor:
        (_, lines), (_, columns) = self._filters(grid)
        products = (lines[:, :, None] * columns[:, None, :]).flatten(1)
        return products.double() / products.sum(1, keepdim=True)

    def _filters(self, grid: Grid) -> Iterator[tuple[Tensor, Tensor]]:
        """On each axis, [patches, taps]: places in the table, and a triangle's heights there as exact integers."""
        for size, places in zip((grid.height, grid.width), grid.places().unbind(1), strict=True):
            distances = (2 * torch.arange(self.side) + 1) * size - (2 * torch.arange(size)[:, None] + 1) * self.side
            heights, sources = (
                (2 * max(self.side, size) - distances.abs()).clamp(min=0).sort(descending=True, stable=True)
            )
            taps = int(heights.count_nonzero(1).max())
            yield sources[places, :taps], heights[places, :taps]


class InterpolatedPositions(Convolution):
    def __init__(self, spec: InterpolatedPositionsSpec, tower: TowerSpec, b: Builder, residual: Residual) -> None:
        super().__init__(spec, tower, b, residual)
        self.table = b.parameter(b.vector(f"{spec.table}.weight", (spec.side**2, b.hidden_size)))
        self.neighbours = grid_table(b, "neighbours", spec.neighbours, spec.most_terms)
        self.weights = grid_table(b, "neighbours' weights", spec.weights, spec.most_terms, dtype=torch.float32)
        b.needs.cases.append(accuracy(images.mixed, 4, b.hidden_size))

    def __call__(self, unit: Unit) -> Tensor:
        step, x = unit.patches, super().__call__(unit)
        table = self.table.value.view(-1, x.shape[1])
        step.ops.mix_rows(table, self.neighbours.value, self.weights.value, x, step.live, add=True)
        return x


def _in_table(side: int, grid: Grid) -> Tensor:
    """[patches, 2]: each one's line and column there. A float64 quotient of integers is the same on every machine."""
    return (grid.places() * (side - 1)).double() / torch.tensor([grid.height - 1, grid.width - 1]).clamp(min=1)
