"""LFM3's attention, in which one sigmoid multiplies each head's output. Every rank computes the few gates."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.testing import rows
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.shard.model.blocks.attention import Attention, AttentionSpec
from lockstep.shard.model.blocks.residual import Mixer, Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.step import Step


@dataclass(frozen=True)
class HeadGatesSpec:
    attention: AttentionSpec

    def build(self, b: Builder, residual: Residual) -> Mixer:
        return HeadGates(self.attention, b.within(self.attention.names.module), residual)


class HeadGates(Attention):
    def __init__(self, spec: AttentionSpec, b: Builder, residual: Residual) -> None:
        super().__init__(spec, b, residual)
        gates = b.exact([b.rows(("gate_proj", "g_proj"), spec.num_heads)])
        self.gates = b.projection(gates, b.scratch(spec.num_heads, dtype=torch.float32))
        b.needs.cases.append(accuracy(rows.gated_by_head, spec.num_heads, spec.head_dim))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        mixed = super().__call__(x, step)
        step.ops.multiply(mixed, self.gates(x, step), step.live, sigmoid=True)
        return mixed
