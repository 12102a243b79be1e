"""Mistral 3's projector, whose first layer reads a square channel by channel, and not patch by patch."""

from dataclasses import replace

from torch import Tensor

from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.vision.merger import Merger, MergerSpec
from lockstep.shard.model.vision.tower import TowerSpec
from lockstep.shard.model.vision.unit import Unit


class UnfoldedSpec(MergerSpec):
    def build(self, tower: TowerSpec, b: Builder, out: Buffer) -> Merger:
        return Unfolded(self, tower, replace(b, norm_spec=self.norm_spec or b.norm_spec), out)


class Unfolded(Merger):
    def __init__(self, spec: MergerSpec, tower: TowerSpec, b: Builder, out: Buffer) -> None:
        super().__init__(spec, tower, b, out)
        self.normed = b.scratch(b.hidden_size)

    def __call__(self, x: Tensor, unit: Unit) -> None:
        step, normed, merged = unit.patches, self.normed(unit.patches), self.merged(unit.rows)
        step.ops.norm(x, self.norm.value, normed, step.live)
        # No op transposes. A tower is never captured, so torch can copy.
        merged.unflatten(1, (x.shape[1], -1)).copy_(normed.unflatten(0, (len(merged), -1)).transpose(1, 2))
        for linear in self.linears:
            merged = linear(merged, unit.rows)
