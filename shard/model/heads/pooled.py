"""The head of a model that embeds or classifies: one float32 row for each input. Every rank computes it whole."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from lockstep.kernels.layouts import Activation, Norm, Pooling
from lockstep.kernels.testing import encoders
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.builder import Builder, NormSpec
from lockstep.shard.model.heads.language_model import LanguageModelSpec, head_source
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import MatrixSource


class Stage(Protocol):
    """It takes the rows of the stage before it, and leaves its own in `out`, as float32."""

    out: Buffer

    def __call__(self, x: Tensor, step: Step) -> Tensor: ...


class StageSpec(Protocol):
    def build(self, model: ModelSpec, b: Builder, given: Buffer) -> Stage: ...


@dataclass(frozen=True)
class PooledSpec:
    poolings: tuple[Pooling, ...] = ()  # end to end. Empty: the one row that the step picks
    stages: tuple[StageSpec, ...] = ()

    def build(self, model: ModelSpec, b: Builder) -> "Pooled":
        return Pooled(self, model, b)


class Pooled:
    def __init__(self, spec: PooledSpec, model: ModelSpec, b: Builder) -> None:
        self.reads_every_token = bool(spec.poolings)
        self.stages: list[Stage] = [Pool(spec.poolings, b) if spec.poolings else Widen(b, b.hidden_size)]
        for stage in spec.stages:
            self.stages.append(stage.build(model, b, self.stages[-1].out))
        self.out = self.stages[-1].out

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        for stage in self.stages:
            x = stage(x, step)
        return x


def _rows(b: Builder, width: int, dtype: torch.dtype | None = torch.float32) -> Buffer:
    return b.scratch(width, dtype=dtype, length="logit_rows")


class Pool:
    def __init__(self, poolings: tuple[Pooling, ...], b: Builder) -> None:
        self.poolings, self.out = poolings, _rows(b, len(poolings) * b.hidden_size)
        b.needs.cases.append(accuracy(encoders.pooled, b.hidden_size))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        for pooling, out in zip(self.poolings, self.out(step).chunk(len(self.poolings), dim=1), strict=True):
            step.ops.pool(x, step.runs, pooling, out, step.extras.skipped_rows)
        return self.out(step)


class Widen:
    """From activations to float32."""

    def __init__(self, b: Builder, width: int) -> None:
        self.out, self.unused = _rows(b, width), _rows(b, width, None)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        step.ops.add_norm(x, self.out(step), Norm(), self.unused(step), step.live, first=True)
        return self.out(step)


class Narrow:
    """From float32 to the activations that a matmul takes."""

    def __init__(self, b: Builder, width: int) -> None:
        self.out = _rows(b, width, None)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        if x.dtype == self.out.dtype:
            return x
        step.ops.norm(x, Norm(), self.out(step), step.live)
        return self.out(step)


@dataclass(frozen=True)
class DenseSpec:
    """Never quantized: it is small, and its errors reach the answer undamped."""

    module: str
    outputs: int
    bias: bool = True
    activation: Activation = Activation.NONE
    tanh: bool = False

    def build(self, model: ModelSpec, b: Builder, given: Buffer) -> Stage:
        return Dense(self, b, given.row[-1])


class Dense:
    def __init__(self, spec: DenseSpec, b: Builder, width: int) -> None:
        parts, height = (b.rows(spec.module, spec.outputs),), spec.outputs
        source = MatrixSource(parts, width, range(width), b.formats.plain, bias=spec.bias, activation=spec.activation)
        self.tanh, self.narrow = spec.tanh, Narrow(b, width)
        # A matmul that ends in an activation writes activations.
        self.widen = Widen(b, height) if spec.activation else None
        self.projection = b.projection(source, _rows(b, height, None if self.widen else torch.float32))
        self.out = (self.widen or self.projection).out

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = self.projection(self.narrow(x, step), step)
        if self.tanh:
            step.ops.rescale(x, 1.0, step.live, cap=1.0)
        return self.widen(x, step) if self.widen else x


@dataclass(frozen=True)
class RowNormSpec:
    module: str
    norm: NormSpec

    def build(self, model: ModelSpec, b: Builder, given: Buffer) -> Stage:
        return RowNorm(self, replace(b, norm_spec=self.norm, hidden_size=given.row[-1]))


class RowNorm:
    def __init__(self, spec: RowNormSpec, b: Builder) -> None:
        self.norm, self.normed, self.widen = b.norm(spec.module), _rows(b, b.hidden_size, None), Widen(b, b.hidden_size)
        self.out = self.widen.out

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        step.ops.norm(x, self.norm.value, self.normed(step), step.live)
        return self.widen(self.normed(step), step)


@dataclass(frozen=True)
class UnitLengthSpec:
    def build(self, model: ModelSpec, b: Builder, given: Buffer) -> Stage:
        return UnitLength(b, given)


class UnitLength:
    def __init__(self, b: Builder, given: Buffer) -> None:
        self.out = given
        b.needs.cases.append(accuracy(encoders.normalized, given.row[-1]))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        step.ops.normalize(x, step.live)
        return x


@dataclass(frozen=True)
class AnswersSpec:
    """One token's logit less another's. Only their rows of the language-model head are loaded."""

    head: LanguageModelSpec
    token_ids: tuple[int, ...]

    def build(self, model: ModelSpec, b: Builder, given: Buffer) -> Stage:
        return Answers(self, model, b)


class Answers:
    def __init__(self, spec: AnswersSpec, model: ModelSpec, b: Builder) -> None:
        self.head, self.narrow = spec.head, Narrow(b, b.hidden_size)
        sources = (head_source(model, b, range(token, token + 1), spec.head.bias) for token in spec.token_ids)
        self.projections = [
            b.projection(replace(each, format=b.formats.plain, published=False), _rows(b, 1)) for each in sources
        ]
        self.out = self.projections[-1].out

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = self.narrow(x, step)
        wanted, *others = (self.head.adjust(projection(x, step), step) for projection in self.projections)
        for other in others:
            step.ops.add(other, wanted, step.live, scale=-1.0)
        return self.out(step)
