"""An encoder's attention: each token sees its whole input, and nothing is cached. Ranks split the heads."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from lockstep.kernels.layouts import Runs
from lockstep.kernels.testing import encoders
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.shard.model.blocks.attention import AttentionSpec, Qkv, rank_heads
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.rope import fill_rotary_table
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import VectorSource


@dataclass(frozen=True)
class DistanceBias:
    """A learned term of the scores, for each head and for each bucket of distances. All layers share it."""

    tensor: str  # [buckets, heads]
    num_buckets: int
    buckets: tuple[int, ...]  # of each distance from query to key, with 0 in the middle. The ends serve those beyond

    def source(self, num_heads: int) -> VectorSource:
        taken = tuple(range(bucket, bucket + 1) for bucket in self.buckets)
        return VectorSource((self.tensor,), (self.num_buckets, num_heads), taken, transposed=True)


@dataclass(frozen=True)
class BidirectionalSpec:
    attention: AttentionSpec  # its heads, projections, rope and scale
    reach: int | None = None  # how far a token sees to either side
    bias: DistanceBias | None = None

    def build(self, b: Builder, residual: Residual) -> "Bidirectional":
        return Bidirectional(self, b.within(self.attention.names.module), residual)


class Bidirectional:
    def __init__(self, spec: BidirectionalSpec, b: Builder, residual: Residual) -> None:
        self.spec, self.integer, attention = spec, b.integer_attention, spec.attention
        split, keys, self.heads = rank_heads(attention, b.partition)
        self.qkv = Qkv(attention, b, split.own, keys)
        self.mixed = b.result(columns := split.times(attention.head_dim))
        self.output = b.linear(attention.names.output, columns.total, residual.update, attention.output_bias)
        self.own = slice(split.own.start, split.own.stop)
        self.bias = b.parameter(spec.bias.source(attention.num_heads) if spec.bias else None)

        shape = encoders.EncoderShape(self.heads, reach=spec.reach, biased=bool(spec.bias), integer=self.integer)
        b.needs.cases.append(accuracy(encoders.attended, shape))
        if rope := attention.rope:
            self.rotary = b.table(rope, "positions", attention.rotary_dim, partial(fill_rotary_table, rope))
            options = (attention.head_dim, attention.rotary_dim, attention.interleaved)
            b.needs.cases.append(accuracy(encoders.rotated, *options))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, attention, heads = step.ops, self.spec.attention, self.heads
        qkv, _ = self.qkv(x, step)
        self.rotate(qkv[:, : (heads.query + heads.kv) * heads.dim], step)
        bias = self.bias.value[self.own] if self.spec.bias else None
        runs, out = self.runs(step), self.mixed.own(step)
        ops.bidirectional_attention(qkv, heads, runs, out, attention.scale, self.spec.reach, bias, self.integer)
        return self.mixed.gather(step)

    def rotate(self, x: Tensor, step: Step) -> None:
        """The queries and the keys."""
        if (attention := self.spec.attention).rope:
            step.ops.rope(x, self.heads.dim, self.rotary.tensor, step.batch.positions, step.live, attention.interleaved)

    def runs(self, step: Step) -> Runs:
        return step.runs
