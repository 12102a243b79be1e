"""The first stage: from pixels to an embedding for each patch."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.kernels.testing import images
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder, Name
from lockstep.shard.model.vision.tower import TowerSpec
from lockstep.shard.model.vision.unit import Unit
from lockstep.shard.weights.sources import MatrixSource


class Patches:
    """Each patch's normalized pixels, as a row: [channel, frame, y, x], or else [y, x, channel]."""

    def __init__(self, tower: TowerSpec, b: Builder, channels_last: bool = False, frames: int = 1) -> None:
        """A tower that also reads video takes a still image as several equal frames."""
        self.size, self.channels_last, self.frames = tower.processor.patch, channels_last, frames
        levels = torch.from_numpy(tower.processor.pixels.table())
        self.levels = b.table("levels", 3, 256, lambda table: table.copy_(levels))
        self.width = 3 * frames * self.size**2
        self.out = b.scratch(self.width)
        b.needs.cases.append(accuracy(images.patches, self.size, frames, channels_last))

    def __call__(self, unit: Unit) -> Tensor:
        step, out, levels = unit.patches, self.out(unit.patches), self.levels.tensor
        numbers = step.batch.token_ids
        step.ops.patchify(unit.pixels, self.size, levels, numbers, out, step.live, self.frames, self.channels_last)
        return out


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec:
    """A convolution whose stride is its size, which is a matmul on the patches."""

    module: Name = field(compare=False)
    bias: bool = True
    channels_last: bool = False
    frames: int = 1
    norm: str | None = None  # the module of a norm that follows

    def build(self, tower: TowerSpec, b: Builder, residual: Residual) -> "Convolution":
        return Convolution(self, tower, b, residual)


class Convolution:
    def __init__(self, spec: ConvolutionSpec, tower: TowerSpec, b: Builder, residual: Residual) -> None:
        self.patches, self.out = Patches(tower, b, spec.channels_last, spec.frames), residual.update
        self.projection = b.linear(spec.module, self.patches.width, self.out, spec.bias)
        self.norm = b.norm(spec.norm)

    def __call__(self, unit: Unit) -> Tensor:
        return self.norm(self.projection(self.patches(unit), unit.patches), unit.patches)


@dataclass(frozen=True, kw_only=True)
class FixedPositionsSpec(ConvolutionSpec):
    """Adds a row of a table for each patch. Every unit has the table's size."""

    table: Name = field(compare=False)

    def build(self, tower: TowerSpec, b: Builder, residual: Residual) -> Convolution:
        return FixedPositions(self, tower, b, residual)


class FixedPositions(Convolution):
    def __init__(self, spec: FixedPositionsSpec, tower: TowerSpec, b: Builder, residual: Residual) -> None:
        super().__init__(spec, tower, b, residual)
        rows = b.rows(spec.table, tower.processor.max_patches)
        self.table = b.parameter(MatrixSource((rows,), b.hidden_size, range(b.hidden_size), b.formats.plain))
        self.looked_up = b.scratch(b.hidden_size)

    def __call__(self, unit: Unit) -> Tensor:
        step, x = unit.patches, super().__call__(unit)
        step.ops.embed(step.batch.token_ids, self.table.value.weight, self.looked_up(step), step.live)
        step.ops.add(x, self.looked_up(step), step.live)
        return x
