"""Causal attention through the paged KV cache. Ranks split the query heads, and hold the KV heads that they read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from lockstep.kernels.layouts import (
    BLOCK_TOKENS,
    KV_CODES,
    ONE_AXIS,
    Axes,
    Batch,
    Heads,
    KvCache,
    Norm,
    NormKind,
    Scoring,
)
from lockstep.kernels.testing.attention import AttentionShape, mixed_step
from lockstep.kernels.testing.catalogue import LONG_CONTEXT, accuracy
from lockstep.shard.model.blocks.growth import QueryGrowth
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.partition import Partition, Split, columns_of, even_cuts, groups_of, scaled
from lockstep.shard.model.parts import Cache, Normalization, Parameter
from lockstep.shard.model.rope import Rope, fill_axes, fill_rotary_table
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import KvEqualizerSource, Rows, VectorSource


@dataclass(frozen=True)
class AttentionNames:
    module: str = "self_attn"
    output: str = "o_proj"
    fused: str | None = None  # one module in place of the three projections
    projections: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    grouped: bool = False  # it has each KV head after its own query heads, and not all queries first
    norms: tuple[str, str] = ("q_norm", "k_norm")


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope | None = None
    interleaved: bool = False  # rope pairs neighbouring dimensions
    window: int | None = None  # None attends to everything
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["shared", "by head", "row"] | None = None  # its weights; with "row", one norm spans all heads
    value_norm: bool = False
    values_are_keys: bool = False  # before their norms and rope
    kv_from: int | None = None  # the earlier layer whose keys and values it reads, having none of its own
    clip: float | None = None  # the hard cap on queries, keys and values
    query_growth: tuple[float, int] | None = None  # (b, n): a query is multiplied by 1 + b * log(1 + position // n)
    scale: float | None = None  # of scores; None is head_dim ** -0.5
    cap: float | None = None  # the soft cap on scores
    slopes: tuple[float, ...] | None = None  # ALiBi's, by head
    sinks: bool = False
    gated: bool = False  # the sigmoid of a projection multiplies the output
    sees_ahead: bool = field(default=False, compare=False)  # the rows of an image see each other. Text is unchanged
    names: AttentionNames = field(default=AttentionNames(), compare=False)

    @property
    def group(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def rotary_dim(self) -> int:
        return self.rope.dim or self.head_dim if self.rope else 0

    def build(self, b: Builder, residual: Residual) -> "Attention":
        return Attention(self, b.within(self.names.module), residual)


class Attention:
    def __init__(self, spec: AttentionSpec, b: Builder, residual: Residual) -> None:
        split, keys, self.heads = rank_heads(spec, b.partition)
        self.spec, self.eps, queries = spec, b.norm_spec.eps, split.own
        self.qkv = (RowNormedQkv if spec.qk_norm == "row" else partial(Qkv, stored=True))(spec, b, queries, keys)
        self.mixed = b.result(columns := split.times(spec.head_dim))
        self.output = b.linear(spec.names.output, columns.total, residual.update, spec.output_bias)
        self.sinks = b.parameter(b.vector("sinks", (spec.num_heads,), [queries]) if spec.sinks else None)

        writer = b.layer if spec.kv_from is None else spec.kv_from
        self.cache, self.equalizers = b.shared(("kv", b.stack, writer), lambda: _declare_cache(spec, b, keys))
        if spec.rope:
            self.rotary = b.table(spec.rope, "positions", spec.rotary_dim, partial(fill_rotary_table, spec.rope))
        axes = spec.rope.axes if spec.rope else None
        self.of_pairs = b.table(("axes", axes), 1, len(axes), partial(fill_axes, axes)) if axes else None
        if spec.slopes:
            slopes = torch.tensor([spec.slopes[head] for head in queries])
            self.slopes = b.table(spec.slopes, 1, len(queries), lambda table: table.copy_(slopes))
        self.growth = QueryGrowth(*spec.query_growth, b) if spec.query_growth else None

        b.needs.heads.add(self.heads)
        options = (spec.window, bool(spec.qk_norm), spec.rotary_dim, spec.interleaved)
        shape = AttentionShape(self.heads, b.kv_dtype, *options, cap=spec.cap, alibi=bool(spec.slopes))
        self.declare_cases(b, replace(shape, sinks=spec.sinks, axes=3 if axes else 0, pictures=spec.sees_ahead))

    def declare_cases(self, b: Builder, shape: AttentionShape) -> None:
        b.needs.cases.append(accuracy(mixed_step, shape, LONG_CONTEXT))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, spec, heads, batch = step.ops, self.spec, self.heads, step.batch
        if spec.window and step.extras.window_tables is not None:
            batch = replace(batch, block_tables=step.extras.window_tables)
        rotary, qk_norm = self.rotary.tensor if spec.rope else None, self.qkv.fused_norm.value
        cache, axes, store = self.kv_cache(), self.axes(step), spec.kv_from is None

        qkv, gate = self.qkv(x, step)
        ops.rope_and_store(qkv, rotary, heads, batch, cache, qk_norm, self.eps, spec.interleaved, store, axes)
        q = qkv[:, : heads.query * heads.dim]
        if self.growth:
            self.growth(q, step)
        self.attend(q, batch, step)
        if spec.gated:
            ops.multiply(self.mixed.own(step), gate, step.live, sigmoid=True)
        return self.mixed.gather(step)

    def kv_cache(self) -> KvCache:
        data, *scales = self.cache.tensors
        return KvCache(data, scales[0] if scales else None, self.equalizers.value)

    def axes(self, step: Step) -> Axes:
        if not self.of_pairs or step.extras.shifts is None:
            return ONE_AXIS
        return Axes(step.extras.shifts, self.of_pairs.tensor.view(torch.int32)[0])

    def attend(self, q: Tensor, batch: Batch, step: Step) -> None:
        spec, ahead = self.spec, step.extras.lookaheads if self.spec.sees_ahead else None
        scoring = Scoring(spec.scale, spec.cap, self.slopes.tensor[0] if spec.slopes else None, self.sinks.value)
        step.ops.attention(q, self.heads, batch, self.kv_cache(), self.mixed.own(step), spec.window, scoring, ahead)


class Qkv:
    """One matmul for the rank's queries, keys, values and output gates, as far as the layer has them."""

    def __init__(self, spec: AttentionSpec, b: Builder, queries: range, keys: range, stored: bool = False) -> None:
        """`stored` says that the result goes to `rope_and_store`."""
        rows, dim = _qkv_rows(spec, b, queries, keys), spec.head_dim
        parts = [part for each in rows for part in each]
        out = b.scratch(sum(len(part.taken) for part in parts))
        self.spec, self.projection = spec, b.fused(parts, out, spec.qkv_bias)
        self.ends = [(len(queries) + i * len(keys)) * dim for i in range(3)]

        # `rope_and_store` applies the usual norm of queries and keys. Any other kind is an op of its own.
        fused = stored and spec.qk_norm == "shared" and b.norm_spec.kind == NormKind.RMS
        names = spec.names.norms if spec.kv_from is None else spec.names.norms[:1] * 2  # without keys of its own
        self.fused_norm = b.parameter(qk_gains(b, names, dim) if fused else None)
        self.norms = [Normalization(), Normalization(), Normalization()]
        if spec.qk_norm and not fused:
            for index, (own, total) in enumerate([(queries, spec.num_heads), (keys, spec.num_kv_heads)]):
                layout = ((total, dim), [own]) if spec.qk_norm == "by head" else ((dim,), [range(dim)] * len(own))
                self.norms[index] = b.declare(Normalization(b.norm_source(spec.names.norms[index], *layout)))
        if spec.value_norm and spec.kv_from is None:
            self.norms[2] = Normalization(value=Norm(NormKind.RMS, b.norm_spec.eps))

    def __call__(self, x: Tensor, step: Step) -> Sequence[Tensor]:
        """What `rope_and_store` takes, and the gates."""
        out = self.projection(x, step)
        if self.spec.clip:
            step.ops.rescale(out, 1.0, step.live, self.spec.clip, hard=True)
        for norm, part in zip(self.norms, out.tensor_split(self.ends, dim=1), strict=False):
            norm(part, step, self.spec.head_dim)
        return out.tensor_split(self.ends[-1:], dim=1)


class RowNormedQkv:
    """A norm over all heads needs the gathered row, of which the rank then keeps its own heads."""

    def __init__(self, spec: AttentionSpec, b: Builder, queries: range, keys: range) -> None:
        dim, self.fused_norm = spec.head_dim, b.parameter(None)
        self.widths = [heads * dim for heads in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
        columns, rows = b.partition.columns(sum(self.widths)), []
        for index, (name, width) in enumerate(zip(spec.names.projections, self.widths, strict=True)):
            first = sum(self.widths[:index])
            taken = range(max(columns.own.start - first, 0), min(columns.own.stop - first, width))
            rows.append(b.rows(name, width, taken or range(0), sensitive=True))  # every rank names every module
        self.projection = b.projection(b.matrix(rows, b.hidden_size, spec.qkv_bias), b.scratch(columns))
        self.q_norm, self.k_norm = (
            b.declare(Normalization(b.norm_source(name, (width,))))
            for name, width in zip(spec.names.norms, self.widths, strict=False)
        )
        self.own = [scaled(heads, dim) for heads in (queries, keys, keys)]
        self.kept = b.scratch(sum(map(len, self.own))) if b.partition.world_size > 1 else None

    def __call__(self, x: Tensor, step: Step) -> Sequence[Tensor]:
        out = self.projection(x, step)
        q, k, v = out.split(self.widths, dim=1)
        parts = self.q_norm(q, step), self.k_norm(k, step), v
        if self.kept:
            out = self.kept(step)
            for part, own, target in zip(parts, self.own, out.split(list(map(len, self.own)), dim=1), strict=True):
                step.ops.norm(columns_of(part, own), Norm(), target, step.live)  # which only copies
        return out, out[:, :0]


def rank_heads(spec: AttentionSpec, partition: Partition) -> tuple[Split, range, Heads]:
    """The split of the query heads, the KV heads that the rank's read, and both as ops take them."""
    split = split_heads(spec, partition)
    keys = groups_of(split.own, spec.group)
    return split, keys, Heads(len(split.own), len(keys), spec.head_dim, spec.group, split.own.start % spec.group)


def split_heads(spec: AttentionSpec, partition: Partition) -> Split:
    """Evenly, unless cutting between KV heads leaves the fullest rank fewer of them to cache."""
    even, group = partition.evenly(spec.num_heads, "attention heads"), spec.group
    if partition.world_size <= spec.num_kv_heads:
        grouped = partition.evenly(spec.num_kv_heads, "KV heads").times(group)
    else:  # each KV head has a team of ranks
        teams = enumerate(pairwise(even_cuts(partition.world_size, spec.num_kv_heads)))
        starts = (head * group + cut for head, (first, end) in teams for cut in even_cuts(group, end - first)[:-1])
        grouped = Split((*starts, spec.num_heads), partition.rank)
    return min(even, grouped, key=lambda split: max(len(groups_of(range(*own), group)) for own in pairwise(split.cuts)))


def _qkv_rows(spec: AttentionSpec, b: Builder, queries: range, keys: range) -> list[list[Rows]]:
    """Of these queries, keys, values and gates, as far as the layer has them."""
    num_heads, num_kv_heads, dim, group = spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.group

    def heads(name: str, total: int, places: Sequence[int]) -> list[Rows]:
        runs = [places] if isinstance(places, range) else [range(place, place + 1) for place in places]
        return [b.rows(name, total * dim, scaled(run, dim), sensitive=True) for run in runs]

    if spec.names.fused:
        places: list[Sequence[int]] = [queries, *(scaled(keys, 1, num_heads + i * num_kv_heads) for i in (0, 1))]
        if spec.names.grouped:
            places = [[head + 2 * (head // group) for head in queries]]
            places += [[head * (group + 2) + group + i for head in keys] for i in (0, 1)]
        return [heads(spec.names.fused, num_heads + 2 * num_kv_heads, each) for each in places]
    q_proj, k_proj, v_proj = spec.names.projections
    kv = [heads(name, num_kv_heads, keys) for name in (k_proj, k_proj if spec.values_are_keys else v_proj)]
    if spec.gated:  # each head's gate follows its query
        q, gates = (heads(q_proj, 2 * num_heads, [2 * head + half for head in queries]) for half in (0, 1))
        return [q, *kv, gates]
    return [heads(q_proj, num_heads, queries), *(kv if spec.kv_from is None else [])]


def qk_gains(b: Builder, names: Sequence[str], dim: int) -> VectorSource:
    """The weights of the queries' norm and of the keys', as one tensor."""
    q, k = (b.norm_source(name, (dim,)).weight for name in names)
    return replace(q, tensors=q.tensors + k.tensors)


def _declare_cache(spec: AttentionSpec, b: Builder, keys: range) -> tuple[Cache, Parameter[Tensor | None]]:
    """The tensors of a `KvCache`."""
    data, scales = (len(keys), 2, BLOCK_TOKENS * spec.head_dim), (len(keys), 2, BLOCK_TOKENS)
    entry = ((data, b.kv_dtype), (scales, torch.float32)) if b.kv_dtype in KV_CODES else ((data, b.kv_dtype),)
    equalizers = b.parameter(_equalizer_source(spec, b, keys) if b.formats.kv_equalizers else None)
    return b.cache(Cache("blocks", entry, spec.window)), equalizers


def _equalizer_source(spec: AttentionSpec, b: Builder, keys: range) -> KvEqualizerSource:
    dim = spec.head_dim
    q, k, v, *_ = (b.matrix(rows, b.hidden_size) for rows in _qkv_rows(spec, b, scaled(keys, spec.group), keys))
    output = b.matrix([b.rows(spec.names.output, b.hidden_size)], spec.num_heads * dim)

    def gains(name: str, heads: int) -> VectorSource | None:
        shapes = {"shared": (dim,), "by head": (heads, dim), "row": (heads * dim,)}
        return b.norm_source(name, shapes[spec.qk_norm]).weight if spec.qk_norm else None

    q_gains, k_gains = map(gains, spec.names.norms, (spec.num_heads, spec.num_kv_heads))
    return KvEqualizerSource(q, k, v, output, q_gains, k_gains, dim, spec.rotary_dim, spec.interleaved, keys)
