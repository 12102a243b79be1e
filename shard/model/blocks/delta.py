"""Gated DeltaNet: linear attention, which keeps a state in place of keys and values. Ranks split the value heads."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from lockstep.kernels.layouts import DeltaHeads, NormKind
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.kernels.testing.recurrent import mixed_recurrence
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.partition import groups_of, scaled
from lockstep.shard.model.parts import Cache, Normalization
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import NormSource, Rows, VectorSource


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution before it
    stored_by_key_head: bool = field(default=False, compare=False)
    silu_gate: ClassVar[bool] = True

    def build(self, b: Builder, residual: Residual) -> "DeltaNet":
        return DeltaNet(self, b.within("linear_attn"), residual)


class SigmoidDeltaSpec(DeltaSpec):
    """Its output gate is a sigmoid."""

    silu_gate = False


class DeltaNet:
    def __init__(self, spec: DeltaSpec, b: Builder, residual: Residual) -> None:
        split, group = b.partition.evenly(spec.value_heads, "recurrent heads"), spec.value_heads // spec.key_heads
        values, keys, columns = split.own, groups_of(split.own, group), split.times(spec.value_dim)
        self.heads = heads = DeltaHeads(
            len(values), len(keys), spec.key_dim, spec.value_dim, group, values.start % group
        )

        key_width = spec.key_heads * spec.key_dim
        total = 2 * key_width + columns.total
        channels = [*(scaled(keys, spec.key_dim, i * key_width) for i in (0, 1)), scaled(columns.own, 1, 2 * key_width)]
        if spec.stored_by_key_head:
            qkvz, gates = _rows_by_key_head(spec, b, keys, values)
        else:
            qkvz = [
                *(b.rows("in_proj_qkv", total, own) for own in channels),
                b.rows("in_proj_z", columns.total, columns.own),
            ]
            gates = [b.rows(name, spec.value_heads, values) for name in ("in_proj_b", "in_proj_a")]
        self.qkvz = b.fused(qkvz, b.scratch(heads.channels + len(columns.own)))
        self.gates = b.projection(b.exact(gates), b.scratch(2 * heads.value, dtype=torch.float32))
        self.taps = b.parameter(replace(b.vector("conv1d.weight", (total, 1, spec.taps), channels), transposed=True))
        self.rates = b.parameter(
            VectorSource((b.prefix + "A_log", b.prefix + "dt_bias"), (spec.value_heads,), (values,))
        )
        gains = b.vector("norm.weight", (spec.value_dim,), [range(spec.value_dim)] * heads.value)
        self.norm = b.declare(Normalization(NormSource(NormKind.RMS, b.norm_spec.eps, gains)))
        self.silu_gate = spec.silu_gate
        self.convolved, self.mixed = b.scratch(heads.channels), b.result(columns)
        self.output = b.linear("out_proj", columns.total, residual.update)

        history, state = (spec.taps - 1, heads.channels), (heads.value, spec.key_dim * spec.value_dim)
        self.cache = b.cache(Cache("states", ((history, torch.float32), (state, torch.float32))))
        b.needs.features.add(4 * spec.value_heads)
        b.needs.cases.append(accuracy(mixed_recurrence, heads, spec.taps))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, heads, slots, (history, states) = step.ops, self.heads, step.extras.state_slots, self.cache.tensors
        assert slots
        inputs, output_gate = self.qkvz(x, step).tensor_split([heads.channels], dim=1)
        qkv, out = self.convolved(step), self.mixed.own(step)
        ops.convolve(inputs, self.taps.value, step.batch, slots, history, qkv)
        ops.delta_rule(qkv, self.gates(x, step), self.rates.value, heads, step.batch, slots, states, out)
        self.norm(out, step, heads.value_dim)
        ops.multiply(out, output_gate, step.live, sigmoid=True)
        if self.silu_gate:
            ops.multiply(out, output_gate, step.live)
        return self.mixed.gather(step)


def _rows_by_key_head(spec: DeltaSpec, b: Builder, keys: range, values: range) -> tuple[list[Rows], list[Rows]]:
    """Qwen3-Next stores each key head's query and key, then its value heads' values, then their output gates."""
    group = spec.value_heads // spec.key_heads
    stride = 2 * (spec.key_dim + group * spec.value_dim)
    places = [head // group * 2 * group + half * group + head % group for half in (0, 1) for head in values]
    runs = [(head * stride + half * spec.key_dim, spec.key_dim) for half in (0, 1) for head in keys]
    runs += [((at // (2 * group) + 1) * 2 * spec.key_dim + at * spec.value_dim, spec.value_dim) for at in places]
    # A GGUF has them as Qwen3.5 does. Adapters still name the one module.
    key_width, width = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
    qkv = [(head * spec.key_dim + half * key_width) for half in (0, 1) for head in keys]
    qkv += [head * spec.value_dim + 2 * key_width for head in values]
    apart = [("in_proj_qkv", 2 * key_width + width, first) for first in qkv]
    apart += [("in_proj_z", width, head * spec.value_dim) for head in values]
    qkvz = [
        replace(
            b.rows("in_proj_qkvz", spec.key_heads * stride, range(first, first + count)),
            fallbacks=(b.rows(name, total, range(other, other + count)),),
        )
        for (first, count), (name, total, other) in zip(runs, apart, strict=True)
    ]
    return qkvz, [b.rows("in_proj_ba", 2 * spec.value_heads, range(at, at + 1)) for at in places]
