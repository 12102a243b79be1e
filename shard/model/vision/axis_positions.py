"""Gemma 4's stem: each patch gains a learned row for its column, and another for its line."""

from dataclasses import dataclass, field

from torch import Tensor

from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.partition import scaled
from lockstep.shard.model.parts import Normalization
from lockstep.shard.model.vision.attention import COLUMN, LINE
from lockstep.shard.model.vision.stem import Convolution, ConvolutionSpec
from lockstep.shard.model.vision.tower import TowerSpec
from lockstep.shard.model.vision.unit import GridTable, Unit, grid_table
from lockstep.shard.weights.sources import MatrixSource


@dataclass(frozen=True, kw_only=True)
class AxisPositionsSpec(ConvolutionSpec):
    table: str = field(compare=False)  # [2, length, hidden]
    length: int = field(compare=False)
    axis_first: bool = field(default=True, compare=False)  # or else the table is [length, 2, hidden]
    pixel_norm: str | None = None  # the module of a norm on each patch's pixels

    def build(self, tower: TowerSpec, b: Builder, residual: Residual) -> Convolution:
        return AxisPositions(self, tower, b, residual)

    def source(self, index: int, reached: range, b: Builder) -> MatrixSource:
        """The rows of one axis that a unit can reach."""
        width = b.hidden_size
        if self.axis_first:
            rows = b.rows(self.table, 2 * self.length, scaled(reached, 1, index * self.length))
            return MatrixSource((rows,), width, range(width), b.formats.plain)
        rows = b.rows(self.table, self.length, reached)
        return MatrixSource((rows,), 2 * width, scaled(range(width), 1, index * width), b.formats.plain)


class AxisPositions(Convolution):
    def __init__(self, spec: AxisPositionsSpec, tower: TowerSpec, b: Builder, residual: Residual) -> None:
        super().__init__(spec, tower, b, residual)
        norm = b.norm_source(spec.pixel_norm, (self.patches.width,)) if spec.pixel_norm else None
        self.pixel_norm, self.looked_up = b.declare(Normalization(norm)), b.scratch(b.hidden_size)
        reached = range(tower.processor.max_rows * tower.merge)
        self.tables = [b.parameter(spec.source(index, reached, b)) for index in range(2)]
        self.places = [_places(b, axis) for axis in (COLUMN, LINE)]

    def __call__(self, unit: Unit) -> Tensor:
        step = unit.patches
        x = self.norm(self.projection(self.pixel_norm(self.patches(unit), step), step), step)
        for table, places in zip(self.tables, self.places, strict=True):
            step.ops.embed(places.value, table.value.weight, self.looked_up(step), step.live)
            step.ops.add(x, self.looked_up(step), step.live)
        return x


def _places(b: Builder, axis: int) -> GridTable:
    return grid_table(b, ("places", axis), lambda grid: grid.places()[:, axis])
