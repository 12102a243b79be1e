"""Mamba-2: a state-space mixer, which keeps a state in place of keys and values. Ranks split the heads."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import MambaHeads
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.kernels.testing.mamba import mixed_scan
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.partition import groups_of, scaled
from lockstep.shard.model.parts import Cache, Normalization
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import VectorSource


@dataclass(frozen=True, kw_only=True)
class MambaSpec:
    num_heads: int
    num_groups: int  # of heads, which share B, C and a norm
    head_dim: int
    state_dim: int
    taps: int  # of the convolution before the scan
    convolution_bias: bool = True
    projection_bias: bool = False
    step_limits: tuple[float, float] = (0.0, math.inf)
    module: str = field(default="mamba", compare=False)

    def build(self, b: Builder, residual: Residual) -> "Mamba":
        return Mamba(self, b.within(self.module), residual)


class Mamba:
    def __init__(self, spec: MambaSpec, b: Builder, residual: Residual) -> None:
        split, group = b.partition.evenly(spec.num_heads, "Mamba heads"), spec.num_heads // spec.num_groups
        own, groups, columns = split.own, groups_of(split.own, group), split.times(spec.head_dim)
        self.heads = heads = MambaHeads(
            len(own), len(groups), spec.head_dim, spec.state_dim, group, own.start % group, *spec.step_limits
        )

        width, b_width = columns.total, spec.num_groups * spec.state_dim
        total = width + 2 * b_width
        channels = [columns.own, *(scaled(groups, spec.state_dim, first) for first in (width, width + b_width))]
        taken = [columns.own, *(scaled(each, 1, width) for each in channels), scaled(own, 1, width + total)]
        rows = [b.rows("in_proj", width + total + spec.num_heads, each) for each in taken]
        self.input = b.fused(rows, b.scratch(sum(map(len, taken))), spec.projection_bias)
        self.taps = b.parameter(replace(b.vector("conv1d.weight", (total, 1, spec.taps), channels), transposed=True))
        self.bias = b.parameter(b.vector("conv1d.bias", (total,), channels) if spec.convolution_bias else None)
        rates = tuple(b.prefix + name for name in ("A_log", "dt_bias", "D"))
        self.rates = b.parameter(VectorSource(rates, (spec.num_heads,), (own,)))
        self.norm = b.declare(Normalization(b.norm_source("norm", (width,))))
        self.convolved, self.mixed = b.scratch(heads.channels), b.result(columns)
        self.output = b.linear("out_proj", width, residual.update, spec.projection_bias)

        history, state = (spec.taps - 1, heads.channels), (heads.count, spec.state_dim * spec.head_dim)
        self.cache = b.cache(Cache("states", ((history, torch.float32), (state, torch.float32))))
        b.needs.cases.append(accuracy(mixed_scan, heads, spec.taps))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, heads, slots, (history, states) = step.ops, self.heads, step.extras.state_slots, self.cache.tensors
        assert slots
        gate, inputs, steps = self.input(x, step).split([heads.width, heads.channels, heads.count], dim=1)
        xbc, out = self.convolved(step), self.mixed.own(step)
        ops.convolve(inputs, self.taps.value, step.batch, slots, history, xbc, bias=self.bias.value)
        ops.selective_scan(xbc, gate, steps, self.rates.value, heads, step.batch, slots, states, out)
        # A group's norm may span ranks, so each rank norms the whole row after the gather.
        return self.norm(self.mixed.gather(step), step, heads.group * heads.dim)
