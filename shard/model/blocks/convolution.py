"""LFM's gated short convolution. Each channel mixes only with its own last values, so ranks split the channels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.kernels.testing.catalogue import accuracy
from lockstep.kernels.testing.recurrent import plain_convolution
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.partition import scaled
from lockstep.shard.model.parts import Cache
from lockstep.shard.model.step import Step


@dataclass(frozen=True)
class ConvolutionSpec:
    taps: int

    def build(self, b: Builder, residual: Residual) -> "Convolution":
        return Convolution(self, b.within("conv"), residual)


class GatedConvolution(ABC):
    """The projections and the two gates around a convolution."""

    def __init__(self, b: Builder, residual: Residual, module: str, shape: tuple[int, ...]) -> None:
        hidden, own = b.hidden_size, residual.columns.own
        rows = [b.rows("in_proj", 3 * hidden, scaled(own, 1, part * hidden)) for part in range(3)]
        self.input = b.projection(b.matrix(rows, hidden), b.scratch(3 * len(own)))
        self.taps = b.parameter(replace(b.vector(f"{module}.weight", (hidden, 1, *shape), [own]), transposed=True))
        self.mixed = b.result(residual.columns)
        self.output = b.linear("out_proj", hidden, residual.update)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        input_gate, output_gate, x = self.input(x, step).tensor_split(3, dim=1)
        step.ops.multiply(x, input_gate, step.live)
        self.convolve(x, out := self.mixed.own(step), step)
        step.ops.multiply(out, output_gate, step.live)
        return self.mixed.gather(step)

    @abstractmethod
    def convolve(self, x: Tensor, out: Tensor, step: Step) -> None: ...


class Convolution(GatedConvolution):
    def __init__(self, spec: ConvolutionSpec, b: Builder, residual: Residual) -> None:
        super().__init__(b, residual, "conv", (spec.taps,))
        channels = len(residual.columns.own)
        self.history = b.cache(Cache("states", (((spec.taps - 1, channels), torch.float32),)))
        b.needs.cases.append(accuracy(plain_convolution, channels, spec.taps))

    def convolve(self, x: Tensor, out: Tensor, step: Step) -> None:
        slots = step.extras.state_slots
        assert slots
        step.ops.convolve(x, self.taps.value, step.batch, slots, self.history.tensors[0], out, silu=False)
