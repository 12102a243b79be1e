"""A post-norm that only one of a layer's two blocks has."""

from dataclasses import dataclass, field

from lockstep.shard.model.blocks.residual import Block, FeedForwardSpec, Residual
from lockstep.shard.model.builder import Builder


@dataclass(frozen=True)
class PostNormedSpec:
    inner: FeedForwardSpec
    name: str = field(compare=False)

    def build(self, b: Builder, residual: Residual) -> Block:
        inner, norm = self.inner.build(b, residual), b.norm(self.name)
        return lambda x, step: norm(inner(x, step), step)
