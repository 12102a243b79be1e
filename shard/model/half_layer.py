"""Nemotron-H's wiring: a layer has one norm, and then a mixer or an MLP alone."""

from dataclasses import dataclass

from torch import Tensor

from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.decoder import Layer, LayerSpec
from lockstep.shard.model.step import Step


@dataclass(frozen=True)
class HalfLayerSpec(LayerSpec):
    def build(self, b: Builder, residual: Residual) -> Layer:
        return (MixerLayer if self.mixer else MlpLayer)(self, b, residual)


class MixerLayer(Layer):
    def __init__(self, spec: LayerSpec, b: Builder, residual: Residual) -> None:
        assert spec.mixer
        self.residual, self.first = residual, b.layer == 0
        self.mixer_norm, self.mixer = b.norm(spec.names.mixer_norm), spec.mixer.build(b, residual)
        self.mixed = self.mixer.mixed

    def finish(self, x: Tensor, step: Step) -> Tensor:
        return self.mixer.output(x, step)


class MlpLayer(Layer):
    def __init__(self, spec: LayerSpec, b: Builder, residual: Residual) -> None:
        assert spec.mlp
        self.residual, self.first = residual, b.layer == 0
        self.mlp_norm, self.mlp = b.norm(spec.names.mlp_norm), spec.mlp.build(b, residual)
        # Not the residual's own normed rows: the last layer's must outlast the final norm of each set of picked rows.
        self.mixed = b.scratch(b.hidden_size)

    def mix(self, x: Tensor, step: Step) -> Tensor:
        step.ops.add_norm(x, self.residual(step), self.mlp_norm.value, self.mixed(step), step.live, self.first)
        return self.mixed(step)

    def finish(self, x: Tensor, step: Step) -> Tensor:
        return self.mlp(x, step)
