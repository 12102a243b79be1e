"""Positions for a unit of any size, from a square table that is stretched over its grid."""

from dataclasses import dataclass, field
from functools import partial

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

    def build(self, tower: TowerSpec, b: Builder, residual: Residual) -> Convolution:
        return InterpolatedPositions(self, tower, b, residual)


class InterpolatedPositions(Convolution):
    def __init__(self, spec: InterpolatedPositionsSpec, tower: TowerSpec, b: Builder, residual: Residual) -> None:
        super().__init__(spec, tower, b, residual)
        self.table = b.parameter(b.vector(f"{spec.table}.weight", (spec.side**2, b.hidden_size)))
        self.neighbours = grid_table(b, "neighbours", partial(_neighbours, spec.side), 4)
        self.weights = grid_table(b, "neighbours' weights", partial(_weights, spec.side), 4, dtype=torch.float32)
        b.needs.cases.append(accuracy(images.mixed, 4, b.hidden_size))

    def __call__(self, unit: Unit) -> Tensor:
        step, x = unit.patches, super().__call__(unit)
        table = self.table.value.view(-1, x.shape[1])
        step.ops.mix_rows(table, self.neighbours.value, self.weights.value, x, step.live, add=True)
        return x


def _neighbours(side: int, grid: Grid) -> Tensor:
    """[patches, 4]: the table's rows around each patch."""
    before = _in_table(side, grid).floor().long()
    lines, columns = torch.stack([before, (before + 1).clamp(max=side - 1)], dim=2).unbind(1)
    return (lines[:, :, None] * side + columns[:, None, :]).flatten(1)


def _weights(side: int, grid: Grid) -> Tensor:
    beyond = _in_table(side, grid).frac()
    lines, columns = torch.stack([1 - beyond, beyond], dim=2).unbind(1)
    return (lines[:, :, None] * columns[:, None, :]).flatten(1)


def _in_table(side: int, grid: Grid) -> Tensor:
    """[patches, 2]: each one's line and column there. A float64 quotient of integers is the same on every machine."""
    return (grid.places() * (side - 1)).double() / torch.tensor([grid.height - 1, grid.width - 1]).clamp(min=1)
