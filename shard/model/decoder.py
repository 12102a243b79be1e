"""Embeddings in, hidden rows out. The decoder only calls ops and gathers on fixed buffers, so it can be captured."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from lockstep.shard.model.blocks.residual import FeedForwardSpec, MixerSpec, Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.step import Step


@dataclass(frozen=True)
class LayerNames:
    mixer_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    mixer_post_norm: str = "post_attention_layernorm"
    mlp_post_norm: str = "post_feedforward_layernorm"


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec | None  # only a layer of `half_layer.py` lacks one of the two
    mlp: FeedForwardSpec | None
    names: LayerNames = field(default=LayerNames(), compare=False)
    norms: Literal["pre", "post", "both"] = "pre"  # around each of the two
    parallel: bool = False
    scale: float = 1.0  # of what they add to the residual

    def build(self, b: Builder, residual: Residual) -> "Layer":
        return (ParallelLayer if self.parallel else Layer)(self, b, residual)


class Layer:
    """In two halves: `mix` needs every token of the step, and `finish` works on each row alone."""

    def __init__(self, spec: LayerSpec, b: Builder, residual: Residual) -> None:
        assert spec.mixer and spec.mlp
        names, pre, post = spec.names, spec.norms != "post", spec.norms != "pre"
        self.residual, self.first = residual, b.layer == 0
        self.mixer_norm = b.norm(names.mixer_norm if pre else None)
        self.mixer = spec.mixer.build(b, residual)
        self.mixed = self.mixer.mixed  # what `mix` returns
        self.mixer_post_norm = b.norm(names.mixer_post_norm if post else None, spec.scale)
        self.mlp_norm = b.norm(names.mlp_norm if pre else None)
        self.mlp = spec.mlp.build(b, residual)
        self.mlp_post_norm = b.norm(names.mlp_post_norm if post else None, spec.scale)

    def mix(self, x: Tensor, step: Step) -> Tensor:
        x = self.residual.add_and_norm(x, self.mixer_norm, step, self.first)
        return self.mixer(x, step)

    def finish(self, x: Tensor, step: Step) -> Tensor:
        x = self.mixer_post_norm(self.mixer.output(x, step), step)
        x = self.residual.add_and_norm(x, self.mlp_norm, step)
        return self.mlp_post_norm(self.mlp(x, step), step)


class ParallelLayer(Layer):
    """The mixer and the MLP both read the residual as the layer found it."""

    def finish(self, x: Tensor, step: Step) -> Tensor:
        mixed = self.mixer_post_norm(self.mixer.output(x, step), step)
        x = self.residual.norm(self.mlp_norm, step)
        step.ops.add(self.residual(step), mixed, step.live)
        return self.mlp_post_norm(self.mlp(x, step), step)


class Decoder:
    """Most of a prompt's rows only fill the caches. So the last layer is finished apart, for the rows that are read."""

    def __init__(self, layers: Sequence[LayerSpec], norm: str, b: Builder, residual: Residual) -> None:
        self.residual, self.norm = residual, b.norm(norm)
        *self.layers, self.last = (
            spec.build(replace(b.within(f"{b.stack}.{index}"), layer=index), residual)
            for index, spec in enumerate(layers)
        )
        self.picked = b.scratch(*self.last.mixed.row, length="logit_rows")

    def start(self, x: Tensor, step: Step) -> None:
        """Fills every cache from the embeddings, [tokens, hidden]."""
        num_taps = 0 if step.extras.store is None else step.extras.store.shape[1] - 1
        for tap, layer in enumerate(self.layers, start=1):
            x = layer.finish(layer.mix(x, step), step)
            if tap <= num_taps:  # what a tower saw part of the way up joins the first layers' output
                step.place_stored(self.residual(step), tap)
        self.last.mix(x, step)

    def finish(self, step: Step) -> Tensor:
        """The hidden rows, [rows, hidden]: once for all tokens, or any number of times for picked ones."""
        return self.residual.add_and_norm(self._finish_last(step), self.norm, step)

    def _finish_last(self, step: Step) -> Tensor:
        self.residual.pick(step)
        return self.last.finish(self.picked.pick(self.last.mixed.tensor, step), step)
