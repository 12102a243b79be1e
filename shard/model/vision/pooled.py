"""Gemma's projector: the mean of each square's patches, an RMS norm, and a linear layer."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import Norm, NormKind
from lockstep.kernels.testing import images
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.builder import Builder, NormSpec
from lockstep.shard.model.parts import Normalization
from lockstep.shard.model.vision.tower import TowerSpec
from lockstep.shard.model.vision.unit import Grid, Unit, grid_table


@dataclass(frozen=True, kw_only=True)
class PooledSpec:
    patch_norm: str | None = None  # the module of a norm on each patch, of the layers' kind
    scale: float = 1.0  # of the mean
    standardizer: str | None = None  # the module whose `std_bias` is then subtracted, and whose `std_scale` multiplies
    eps: float
    gains: str | None = None  # the module of the RMS norm, if it has a weight. That is centred on zero
    linear: str = field(compare=False)
    transposed: bool = field(default=False, compare=False)
    output_scale: float = 1.0

    def build(self, tower: TowerSpec, b: Builder, out: Buffer) -> "Pooled":
        return Pooled(self, tower, b, out)


class Pooled:
    def __init__(self, spec: PooledSpec, tower: TowerSpec, b: Builder, out: Buffer) -> None:
        self.spec, width, terms = spec, b.hidden_size, tower.merge**2
        self.patch_norm = b.norm(spec.patch_norm)
        self.normed_patches = b.scratch(width) if spec.patch_norm else None
        self.squares = grid_table(b, "squares", _squares, terms)
        self.weights = b.table("pooling", "logit_rows", terms, lambda table: table.fill_(spec.scale / terms))
        # Until it is standardized, a row may be too large for 16 bits.
        self.pooled = b.scratch(width, dtype=torch.float32, length="logit_rows")
        self.normed = b.scratch(width, length="logit_rows")
        if spec.standardizer:
            self.shift = b.parameter(replace(b.vector(f"{spec.standardizer}.std_bias", (width,)), scale=-1.0))
            self.factors = b.parameter(b.vector(f"{spec.standardizer}.std_scale", (width,)))

        b = replace(b, norm_spec=NormSpec(spec.eps, zero_centred=True), transposed=spec.transposed)
        self.norm = b.norm(spec.gains) if spec.gains else Normalization(value=Norm(NormKind.RMS, spec.eps))
        self.linear, self.output = b.linear(spec.linear, width, out), Normalization(scale=spec.output_scale)
        b.needs.cases.append(accuracy(images.mixed, terms, width))

    def __call__(self, x: Tensor, unit: Unit) -> None:
        step, ops = unit.rows, unit.rows.ops
        pooled, normed = self.pooled(step), self.normed(step)
        if self.normed_patches:
            ops.norm(x, self.patch_norm.value, self.normed_patches(unit.patches), unit.patches.live)
            x = self.normed_patches(unit.patches)
        ops.mix_rows(x, self.squares.value, self.weights(step), pooled, step.live)
        if self.spec.standardizer:
            ops.add(pooled, self.shift.value.expand_as(pooled), step.live)
            ops.norm(pooled, Norm(weight=self.factors.value), normed, step.live)
            pooled = normed
        ops.norm(pooled, self.norm.value, normed, step.live)
        self.output(self.linear(normed, step), step)


def _squares(grid: Grid) -> Tensor:
    return torch.arange(grid.num_patches).view(grid.num_rows, -1)
