"""BERT's wiring: a norm follows each sum, and its result is the residual. The stack's own norm comes first."""

from dataclasses import dataclass

from torch import Tensor

from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.decoder import Decoder, Layer, LayerSpec
from lockstep.shard.model.step import Step


@dataclass(frozen=True)
class PostNormLayerSpec(LayerSpec):
    def build(self, b: Builder, residual: Residual) -> Layer:
        return PostNormLayer(self, b, residual)


class PostNormLayer(Layer):
    def mix(self, x: Tensor, step: Step) -> Tensor:
        return self.mixer(x, step)

    def finish(self, x: Tensor, step: Step) -> Tensor:
        x = self.residual.add_and_renew(self.mixer.output(x, step), self.mixer_post_norm, step)
        return self.residual.add_and_renew(self.mlp(x, step), self.mlp_post_norm, step)


class PostNormStack(Decoder):
    def start(self, x: Tensor, step: Step) -> None:
        super().start(self.residual.add_and_renew(x, self.norm, step, first=True), step)

    def finish(self, step: Step) -> Tensor:
        return self._finish_last(step)
