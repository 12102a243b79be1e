"""LFM2's gated short convolution. Each channel mixes only with its own last values, so ranks split the channels."""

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


class Convolution:
    def __init__(self, spec: ConvolutionSpec, b: Builder, residual: Residual) -> None:
        hidden, own = b.hidden_size, residual.columns.own
        rows = [b.rows("in_proj", 3 * hidden, scaled(own, 1, part * hidden)) for part in range(3)]
        self.input = b.projection(b.matrix(rows, hidden), b.scratch(3 * len(own)))
        self.taps = b.parameter(replace(b.vector("conv.weight", (hidden, 1, spec.taps), [own]), transposed=True))
        self.mixed = b.result(residual.columns)
        self.output = b.linear("out_proj", hidden, residual.update)
        self.history = b.cache(Cache("states", (((spec.taps - 1, len(own)), torch.float32),)))
        b.needs.cases.append(accuracy(plain_convolution, len(own), spec.taps))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, slots, out = step.ops, step.extras.state_slots, self.mixed.own(step)
        assert slots
        input_gate, output_gate, x = self.input(x, step).tensor_split(3, dim=1)
        ops.multiply(x, input_gate, step.live)
        ops.convolve(x, self.taps.value, step.batch, slots, self.history.tensors[0], out, silu=False)
        ops.multiply(out, output_gate, step.live)
        return self.mixed.gather(step)
