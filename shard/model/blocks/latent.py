"""Latent attention: all heads share one cached row a token, a low-rank latent and a rotary key.

Keys and values are never expanded from it. Each head's key matrix is absorbed into its query, and its value matrix is
applied after attention. The expanded form would give other bits, so prompts take the absorbed one too.

Ranks split the heads. Each computes the row, and caches it whole.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lockstep.kernels.latent import LatentCache, LatentHeads
from lockstep.kernels.layouts import BLOCK_TOKENS, KV_CODES
from lockstep.kernels.testing.catalogue import LONG_CONTEXT, accuracy
from lockstep.kernels.testing.latent import LatentShape, mixed_step
from lockstep.shard.model.blocks.growth import QueryGrowth
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.partition import scaled
from lockstep.shard.model.parts import Cache, Normalization, SplitProjection
from lockstep.shard.model.rope import Rope, fill_rotary_table
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import HeadsSource, LatentEqualizerSource, MatrixSource, Rows, VectorSource

NORM_EPS = 1e-6  # of the two low-rank rows, whatever the model's other norms have


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    num_heads: int
    query_rank: int | None  # None projects the queries straight from the hidden row
    latent_dim: int
    plain_dim: int  # of a query or a key, beside its `rotary_dim`
    rotary_dim: int
    value_dim: int
    rope: Rope
    interleaved: bool  # rope pairs neighbouring dimensions
    scale: float  # of scores
    bias: bool = False  # on the output, and on the projections to a low rank
    query_growth: tuple[float, int] | None = None

    def build(self, b: Builder, residual: Residual) -> "LatentAttention":
        return LatentAttention(self, b.within("self_attn"), residual)


class LatentAttention:
    def __init__(self, spec: LatentSpec, b: Builder, residual: Residual) -> None:
        split = b.partition.evenly(spec.num_heads, "attention heads")
        self.spec, self.heads = spec, LatentHeads(len(split.own), spec.latent_dim, spec.plain_dim, spec.rotary_dim)
        self.inputs = Inputs(spec, b, split.own)
        gains = b.vector("kv_a_layernorm.weight", (spec.latent_dim,))
        of_latent, of_key = _equalizer_sources(spec, b, gains) if b.formats.kv_equalizers else (None, None)
        self.gains, self.equalizers = b.parameter(of_latent or gains), b.parameter(of_key)
        self.keys, self.values = (
            b.parameter(replace(each, equalizers=of_latent)) for each in _head_matrices(spec, b, split.own)
        )
        self.absorbed, self.attended = (b.scratch(len(split.own) * spec.latent_dim) for _ in range(2))
        self.mixed = b.result(columns := split.times(spec.value_dim))
        self.output = b.linear("o_proj", columns.total, residual.update, spec.bias)

        self.cache = b.shared(("latent", b.stack, b.layer), lambda: _declare_cache(self.heads, b))
        self.rotary = b.table(spec.rope, "positions", spec.rotary_dim, partial(fill_rotary_table, spec.rope))
        self.growth = QueryGrowth(*spec.query_growth, b) if spec.query_growth else None
        b.needs.heads.add(self.heads.extent)
        b.needs.cases.append(accuracy(mixed_step, LatentShape(self.heads, b.kv_dtype, spec.interleaved), LONG_CONTEXT))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, spec, heads, batch = step.ops, self.spec, self.heads, step.batch
        cache = replace(LatentCache(*self.cache.tensors), equalizers=self.equalizers.value)
        q, row = self.inputs(x, step)
        ops.store_latent(q, row, self.gains.value, NORM_EPS, self.rotary.tensor, heads, batch, cache, spec.interleaved)
        if self.growth:
            self.growth(q, step)
        ops.head_matmul(q, self.keys.value.weight, self.absorbed(step), step.live)
        ops.latent_attention(self.absorbed(step), q, heads, batch, cache, self.attended(step), spec.scale)
        ops.head_matmul(self.attended(step), self.values.value.weight, self.mixed.own(step), step.live)
        return self.mixed.gather(step)


class Inputs:
    """The rank's queries, and the row before its norm and rope. One matmul reads the hidden row for both."""

    def __init__(self, spec: LatentSpec, b: Builder, heads: range) -> None:
        self.rank, queries, row = spec.query_rank, _query_rows(spec, b, heads), _cached_rows(spec, b)
        first = b.rows("q_a_proj", self.rank, sensitive=True) if self.rank else queries
        self.widths = [len(first.taken), row.total]
        out = b.scratch(sum(self.widths))
        self.down: Callable[[Tensor, Step], Tensor]
        if spec.bias and not self.rank:  # `q_proj` never has one
            runs = [b.projection(b.matrix([each], b.hidden_size, each is row), out) for each in (first, row)]
            self.down = SplitProjection(runs, out)
        else:
            self.down = b.fused([first, row], out, spec.bias)
        if self.rank:
            self.norm = b.declare(Normalization(replace(b.norm_source("q_a_layernorm", (self.rank,)), eps=NORM_EPS)))
            self.up = b.projection(b.matrix([queries], self.rank), b.scratch(len(queries.taken)))

    def __call__(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        q, row = self.down(x, step).split(self.widths, dim=1)
        return self.up(self.norm(q, step), step) if self.rank else q, row


def _query_rows(spec: LatentSpec, b: Builder, heads: range) -> Rows:
    name, dim = "q_b_proj" if spec.query_rank else "q_proj", spec.plain_dim + spec.rotary_dim
    return b.rows(name, spec.num_heads * dim, scaled(heads, dim), sensitive=True)


def _cached_rows(spec: LatentSpec, b: Builder) -> Rows:
    return b.rows("kv_a_proj_with_mqa", spec.latent_dim + spec.rotary_dim, sensitive=True)


def _expansion(spec: LatentSpec, b: Builder, heads: range) -> MatrixSource:
    """From the latent to each head's key and then its value."""
    dim = spec.plain_dim + spec.value_dim
    return b.matrix([b.rows("kv_b_proj", spec.num_heads * dim, scaled(heads, dim))], spec.latent_dim)


def _head_matrices(spec: LatentSpec, b: Builder, heads: range) -> list[HeadsSource]:
    """From a head's query to the latent, and from the latent to its value."""
    cuts = (range(spec.plain_dim), True), (range(spec.plain_dim, spec.plain_dim + spec.value_dim), False)
    whole, format = _expansion(spec, b, heads), b.formats.of_heads(b.activation_dtype)
    return [HeadsSource.of(whole, len(heads), cut, turned, format) for cut, turned in cuts]


def _equalizer_sources(spec: LatentSpec, b: Builder, gains: VectorSource) -> tuple[LatentEqualizerSource, ...]:
    """The latent's and the rotary key's."""
    row, heads = _cached_rows(spec, b), range(spec.num_heads)
    parts = row.taken[: spec.latent_dim], row.taken[spec.latent_dim :]
    latent, key = (b.matrix([replace(row, taken=taken)], b.hidden_size) for taken in parts)
    queries = b.matrix([_query_rows(spec, b, heads)], spec.query_rank or b.hidden_size)
    return (
        LatentEqualizerSource(latent, _expansion(spec, b, heads), spec.num_heads, gains),
        LatentEqualizerSource(key, queries, spec.num_heads, interleaved=spec.interleaved),
    )


def _declare_cache(heads: LatentHeads, b: Builder) -> Cache:
    """The tensors of a `LatentCache`."""
    data, scales = ((BLOCK_TOKENS * heads.row,), b.kv_dtype), ((2, BLOCK_TOKENS), torch.float32)
    return b.cache(Cache("blocks", (data, scales) if b.kv_dtype in KV_CODES else (data,)))
