"""How a block declares its parts. The loader, the planner, the pools and LoRA know a model only by what is declared."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lockstep.kernels.integer import SCHEMES
from lockstep.kernels.layouts import Activation, Extent, Heads, NormKind, WeightFormat
from lockstep.kernels.testing.rig import Case
from lockstep.shard.model.arena import Arena, Buffer, Length
from lockstep.shard.model.partition import Partition, Split, groups_of, scaled
from lockstep.shard.model.parts import Cache, Normalization, Parameter, Projection, SplitGate, SplitProjection
from lockstep.shard.model.step import Step
from lockstep.shard.weights.formats import Formats
from lockstep.shard.weights.sources import MatrixSource, NormSource, Rows, Source, VectorSource

Name = str | tuple[str, ...]  # a module of the checkpoint, and then any that may stand in for it
Part = TypeVar("Part")
Declared = TypeVar("Declared", bound=Parameter[Any])


@dataclass(frozen=True)
class NormSpec:
    eps: float
    kind: NormKind = NormKind.RMS
    bias: bool = False
    zero_centred: bool = False  # it multiplies by one plus its weight


@dataclass
class Needs:
    """All that one rank's blocks have declared."""

    parameters: list[Parameter[Any]] = field(default_factory=list)
    arena: Arena = field(default_factory=Arena)
    caches: list[Cache] = field(default_factory=list)
    shared: dict[Hashable, Any] = field(default_factory=dict)
    cases: list[Case] = field(default_factory=list)  # that a GPU must pass before it serves
    # These three size the ops' own scratch: see `Extent`.
    heads: set[Heads] = field(default_factory=set)
    features: set[int] = field(default_factory=set)
    experts_per_token: set[int] = field(default_factory=set)

    def sources(self) -> list[Source]:
        return list(dict.fromkeys(each.source for each in self.parameters if each.source))

    def extent(self, tokens: int, sequences: int, logit_rows: int, positions: int, vocab_size: int = 1) -> Extent:
        matrices = [each.source for each in self.parameters if isinstance(each.source, MatrixSource)]
        num_experts = max(each.num_experts or 0 for each in matrices)
        return Extent(
            tokens=tokens,
            sequences=sequences,
            logit_rows=logit_rows,
            positions=positions,
            heads=covering(self.heads or [Heads(1, 1, 2, 1)]),  # an encoder's attention takes no scratch
            features=max(num_experts, *self.features, *(each.stored_width for each in matrices)),
            vocab_size=vocab_size,
            num_experts=num_experts,
            experts_per_token=max(self.experts_per_token, default=0),
        )


@dataclass(frozen=True, kw_only=True)
class Builder:
    """A place in the model: a module of the checkpoint, and a scope of the arena."""

    needs: Needs
    partition: Partition
    formats: Formats
    activation_dtype: torch.dtype
    kv_dtype: torch.dtype
    hidden_size: int
    norm_spec: NormSpec
    scopes: tuple[Arena, ...]  # from the outermost
    prefix: str = ""
    stack: str = ""  # the module that holds the layers
    layer: int = 0
    transposed: bool = False  # matrices are stored as [in, out]
    integer_attention: bool = False  # of the kind without a cache, which gains by it only on long runs

    def within(self, module: str = "") -> "Builder":
        """For a block that is called from this one, and never while another such is running."""
        self.scopes[-1].inner.append(scope := Arena())
        return replace(self, scopes=(*self.scopes, scope), prefix=f"{self.prefix}{module}." if module else self.prefix)

    def shared(self, key: Hashable, declare: Callable[[], Part]) -> Part:
        """A part that several blocks use. The first to ask declares it."""
        if key not in self.needs.shared:
            self.needs.shared[key] = declare()
        return cast(Part, self.needs.shared[key])

    def scratch(self, *row: int | Split, dtype: torch.dtype | None = None, length: Length = "tokens") -> Buffer:
        """Live while the block runs. It holds activations, unless a type is given."""
        shape = tuple(size.total if isinstance(size, Split) else size for size in row)
        buffer = Buffer(length, shape, dtype or self.activation_dtype, row[-1] if isinstance(row[-1], Split) else None)
        self.scopes[-1].buffers.append(buffer)
        return buffer

    def result(self, width: int | Split) -> Buffer:
        """Live until the block that calls this one ends."""
        return replace(self, scopes=self.scopes[:-1]).scratch(width)

    def table(self, key: Hashable, length: Length, width: int, fill: Callable[[Tensor], object]) -> Buffer:
        """Float32 constants, which live as long as the model."""

        def declare() -> Buffer:
            self.scopes[0].buffers.append(buffer := Buffer(length, (width,), torch.float32, fill=fill))
            return buffer

        return self.shared((key, width), declare)

    def cache(self, cache: Cache) -> Cache:
        self.needs.caches.append(cache)
        return cache

    def rows(self, name: Name, total: int, taken: range | None = None, sensitive: bool = False) -> Rows:
        taken, names = range(total) if taken is None else taken, (name,) if isinstance(name, str) else name
        first, *others = (
            Rows(module, total, taken, self.transposed, packed=self.formats.is_packed(module), sensitive=sensitive)
            for module in (self.prefix + each for each in names)
        )
        return replace(first, fallbacks=tuple(others))

    def matrix(
        self,
        parts: Sequence[Rows],
        width: int,
        bias: bool = False,
        activation: Activation = Activation.NONE,
        experts: int | None = None,
    ) -> MatrixSource:
        """In the format that the flags and the checkpoint give a projection."""
        format, published = self.formats.of_projection(parts, experts or 1, width)
        return MatrixSource(tuple(parts), width, range(width), format, published, bias, activation, experts)

    def runs(self, parts: Sequence[Rows]) -> list[list[Rows]]:
        """Cut where the format changes. A GGUF often has a layer's values in more bits than its keys."""
        return [list(run) for _, run in groupby(parts, self._own_format)]

    def lookup_table(self, rows: Rows, width: int, wanted: range, tied: bool = False) -> MatrixSource:
        """It holds all the blocks that the wanted columns touch. Where it can, it has a tied head's format."""
        format = self._own_format(rows) or self.formats.head
        if not format.blocks and not (tied and format.codes == torch.int16):
            format = WeightFormat(format.dtype) if self.formats.types else self.formats.plain
        block = format.blocks.type.form.size if format.blocks else SCHEMES[format.codes].block if format.codes else 1
        blocks = scaled(groups_of(wanted, block), block)
        return MatrixSource((rows,), width, range(blocks.start, min(blocks.stop, width)), format, bool(format.blocks))

    def exact(self, parts: Sequence[Rows], bias: bool = False) -> MatrixSource:
        """Of the hidden row, and never quantized: a small error in a router or a gate has large effects."""
        return MatrixSource(tuple(parts), self.hidden_size, range(self.hidden_size), self.formats.exact, bias=bias)

    def vector(self, name: str, shape: tuple[int, ...], taken: Sequence[range] = ()) -> VectorSource:
        return VectorSource((self.prefix + name,), shape, tuple(taken) or None)

    def norm_source(self, name: str, shape: tuple[int, ...] = (), taken: Sequence[range] = ()) -> NormSource:
        spec, shape = self.norm_spec, shape or (self.hidden_size,)
        weight = replace(self.vector(f"{name}.weight", shape, taken), offset=float(spec.zero_centred))
        return NormSource(spec.kind, spec.eps, weight, self.vector(f"{name}.bias", shape, taken) if spec.bias else None)

    def declare(self, parameter: Declared) -> Declared:
        self.needs.parameters.append(parameter)
        return parameter

    def parameter(self, source: Source | None) -> Parameter[Any]:
        return self.declare(Parameter(source))

    def projection(self, source: MatrixSource, out: Buffer) -> Projection:
        return self.declare(Projection(source, out))

    def fused(
        self, parts: Sequence[Rows], out: Buffer, bias: bool = False, activation: Activation = Activation.NONE
    ) -> Callable[[Tensor, Step], Tensor]:
        """Several modules of the hidden row. They are one matmul, unless their formats differ."""
        if len(runs := self.runs(parts)) == 1:
            return self.projection(self.matrix(parts, self.hidden_size, bias, activation), out)
        sources = [self.matrix(run, self.hidden_size, bias) for run in runs]
        if activation.gated:
            gate, up = sources
            return SplitGate(self.projection(gate, out), self.projection(up, self.scratch(up.height)), activation)
        return SplitProjection([self.projection(replace(each, activation=activation), out) for each in sources], out)

    def linear(
        self, name: Name, width: int, out: Buffer, bias: bool = False, activation: Activation = Activation.NONE
    ) -> Projection:
        """One module, from `width` inputs to all of `out`."""
        rows = self.rows(name, out.row[-1], out.split.own if out.split else None)
        return self.projection(self.matrix([rows], width, bias, activation), out)

    def norm(self, name: str | None, scale: float = 1.0) -> Normalization:
        """Of the hidden row. Without a name, only the factor is left."""
        return self.declare(Normalization(self.norm_source(name) if name else None, scale=scale))

    def _own_format(self, rows: Rows) -> WeightFormat | None:
        return self.formats.own_format(each.of_expert(0) for each in rows.choices)


def covering(every: Collection[Heads]) -> Heads:
    """Heads that need as much scratch memory as any of these."""
    query = max(heads.query for heads in every)
    return Heads(query, query, max(heads.dim for heads in every), group=1) if len(every) > 1 else next(iter(every))
