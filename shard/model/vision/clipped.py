"""Layers whose linear modules clamp their inputs and their outputs, as those of the smaller Gemma 4's towers do."""

from dataclasses import replace

from torch import Tensor

from lockstep.kernels.layouts import Activation
from lockstep.kernels.testing import images
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.decoder import Layer, LayerSpec
from lockstep.shard.model.parts import Projection
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import BoundsSource, MatrixSource, Rows


class ClippedLayerSpec(LayerSpec):
    def build(self, b: Builder, residual: Residual) -> Layer:
        return super().build(ClippingBuilder(**vars(b)), residual)


class ClippingBuilder(Builder):
    def projection(self, source: MatrixSource, out: Buffer) -> Projection:
        return ClippedProjection(source, out, self)


class ClippedProjection(Projection):
    """Each module has its own bounds, so each needs its own matmul, and the activation follows them all."""

    def __init__(self, source: MatrixSource, out: Buffer, b: Builder) -> None:
        super().__init__(source, out)
        self.modules = [ClippedModule(source, rows, out, b) for rows in source.parts]
        self.widths, self.clamped = [len(rows.taken) for rows in source.parts], b.scratch(source.stored_width)
        self.up = b.scratch(self.widths[1]) if source.activation.gated else None
        b.needs.cases.append(accuracy(images.clamped, source.stored_width))
        if source.activation:
            b.needs.cases.append(accuracy(images.activated, source.activation.name, self.widths[0]))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        own, up = self.out.own(step), self.up(step) if self.up else None
        for module, out in zip(self.modules, own.split(self.widths, dim=1) if up is None else (own, up), strict=True):
            module(x, self.clamped(step), out, step)
        if self.source.activation:
            step.ops.activate(own, self.source.activation, step.live, up)
        return self.out.gather(step)


class ClippedModule:
    def __init__(self, source: MatrixSource, rows: Rows, out: Buffer, b: Builder) -> None:
        parent = rows.module.rpartition(".")[0]
        self.linear = b.declare(Projection(replace(source, parts=(rows,), activation=Activation.NONE), out))
        self.inputs = b.parameter(BoundsSource(f"{parent}.input", source.stored_width))
        self.outputs = b.parameter(BoundsSource(f"{parent}.output", len(rows.taken)))

    def __call__(self, x: Tensor, clamped: Tensor, out: Tensor, step: Step) -> None:
        step.ops.clamp(x, self.inputs.value, clamped, step.live)
        self.linear.multiply(clamped, out, step)
        step.ops.clamp(out, self.outputs.value, out, step.live)
