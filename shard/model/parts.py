"""What blocks are made of. A part is declared from the config alone, and gets its tensors once the plan is made."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar, cast

import torch
from torch import Tensor

from lockstep.kernels.layouts import Activation, Norm
from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.step import Step
from lockstep.shard.weights.loader import Linear
from lockstep.shard.weights.sources import MatrixSource, NormSource, Source

Value = TypeVar("Value")
Entry = tuple[tuple[tuple[int, ...], torch.dtype], ...]  # the shape and type of each of a cache's tensors


@dataclass(eq=False)
class Parameter(Generic[Value]):
    """A weight. Without a source its value stays None, which ops take for one that is left out."""

    source: Source | None
    value: Value = field(default=cast(Value, None), kw_only=True)


@dataclass(eq=False)
class Projection(Parameter[Linear]):
    """A matmul into the rank's columns of `out`, and a gather of the others'."""

    source: MatrixSource
    out: Buffer

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        self.multiply(x, self.out.own(step), step)
        return self.out.gather(step)

    def multiply(self, x: Tensor, out: Tensor, step: Step) -> None:
        step.ops.matmul(x, self.value.weight, out, step.live, self.value.bias, self.addend(x, step))

    def addend(self, x: Tensor, step: Step) -> Tensor | None:
        """What the rows' adapters add to the product."""
        adapters = step.extras.adapters
        return step.lora.addend(x, self.value, adapters, step.live) if step.lora and adapters is not None else None


@dataclass(eq=False)
class SplitProjection:
    """One whose modules differ in format: a matmul for each run of them, into its own columns."""

    runs: Sequence[Projection]
    out: Buffer

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        pieces = self.out.own(step).split([run.source.height for run in self.runs], dim=1)
        for run, piece in zip(self.runs, pieces, strict=True):
            run.multiply(x, piece, step)
        return self.out.gather(step)


@dataclass(eq=False)
class SplitGate:
    """Likewise, for a gated activation."""

    gate: Projection
    up: Projection
    activation: Activation

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        self.gate.multiply(x, gate := self.gate.out.own(step), step)
        step.ops.activate(gate, self.activation, step.live, self.up(x, step))
        return self.gate.out.gather(step)


@dataclass(eq=False)
class Normalization(Parameter[Norm]):
    """A norm and then a constant factor, in place. The default one is the identity."""

    source: NormSource | None = None
    value: Norm = field(default_factory=Norm, kw_only=True)
    scale: float = 1.0

    def __call__(self, x: Tensor, step: Step, group: int | None = None) -> Tensor:
        if self.value.kind:
            step.ops.norm(x, self.value, x, step.live, group)
        if self.scale != 1:
            step.ops.rescale(x, self.scale, step.live)
        return x


@dataclass(eq=False)
class Cache:
    """What a block keeps of a sequence's past: an entry for each block of tokens, or one state for them all."""

    pool: Literal["blocks", "states"]
    entry: Entry
    window: int | None = None  # how far back its tokens are read
    tensors: list[Tensor] = field(init=False)  # each [entries, *its shape]

    @property
    def entry_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.entry)
