"""LFM3's gated convolution over a unit's grid. Each channel mixes only with itself, so ranks split the channels."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lockstep.kernels.testing import images
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.shard.model.blocks.convolution import GatedConvolution
from lockstep.shard.model.blocks.residual import Mixer, Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.step import Step
from lockstep.shard.model.vision.unit import Grid, grid_table


@dataclass(frozen=True)
class GridConvolutionSpec:
    side: int  # odd

    def build(self, b: Builder, residual: Residual) -> Mixer:
        return GridConvolution(self, b.within("conv"), residual)


class GridConvolution(GatedConvolution):
    def __init__(self, spec: GridConvolutionSpec, b: Builder, residual: Residual) -> None:
        super().__init__(b, residual, "spatial_conv", (spec.side, spec.side))
        self.neighbours = grid_table(b, spec, partial(_neighbours, spec.side), spec.side**2)
        b.needs.cases.append(accuracy(images.convolved, spec.side**2, len(residual.columns.own)))

    def convolve(self, x: Tensor, out: Tensor, step: Step) -> None:
        step.ops.convolve_rows(x, self.neighbours.value, self.taps.value, out, step.live)


def _neighbours(side: int, grid: Grid) -> Tensor:
    """[patches, side * side]: as `Ops.convolve_rows` takes them."""
    numbers = grid.numbers()
    rows = (numbers.argsort() + 1).view(grid.height, grid.width)
    squares = torch.nn.functional.pad(rows, [side // 2] * 4).unfold(0, side, 1).unfold(1, side, 1)
    return squares.reshape(grid.num_patches, -1)[numbers]
