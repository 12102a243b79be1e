"""The MLP. Its activation, gated or not, is part of the first matmul."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from lockstep.kernels.layouts import Activation
from lockstep.kernels.testing import matmul
from lockstep.kernels.testing.catalogue import WIDE_INPUTS, accuracy
from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.partition import scaled
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import Rows


@dataclass(frozen=True)
class MlpNames:
    module: str = "mlp"
    up: str = "up_proj"
    down: str = "down_proj"
    gate: str | None = "gate_proj"  # None where it is the first half of `up`


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation = Activation.SWIGLU
    bias: bool = False
    names: MlpNames = field(default=MlpNames(), compare=False)

    def build(self, b: Builder, residual: Residual) -> "Mlp":
        return Mlp(self, b, residual.update)


class Mlp:
    def __init__(self, spec: MlpSpec, b: Builder, out: Buffer) -> None:
        b, columns = b.within(spec.names.module), b.partition.columns(spec.width, "MLP columns")
        self.gate_up = b.fused(_gate_up_rows(spec, b, columns.own), b.scratch(columns), spec.bias, spec.activation)
        self.down = b.linear(spec.names.down, spec.width, out, spec.bias)

        storage = matmul.Storage.of(self.down.source.format)
        b.needs.cases += [
            accuracy(matmul.product, storage, 3, 64, WIDE_INPUTS),
            accuracy(matmul.product, replace(storage, activation=spec.activation), 3, 64, 128),
        ]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return self.down(self.gate_up(x, step), step)


def _gate_up_rows(spec: MlpSpec, b: Builder, own: range) -> list[Rows]:
    if not spec.activation.gated:
        return [b.rows(spec.names.up, spec.width, own)]
    if spec.names.gate:
        return [b.rows(name, spec.width, own) for name in (spec.names.gate, spec.names.up)]
    halves = (b.rows(spec.names.up, 2 * spec.width, scaled(own, 1, first)) for first in (0, spec.width))
    apart = (b.rows(name, spec.width, own) for name in ("gate_proj", "up_proj"))  # as a GGUF may have them
    return [replace(half, fallbacks=(other,)) for half, other in zip(halves, apart, strict=True)]
