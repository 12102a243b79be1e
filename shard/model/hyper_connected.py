"""Qwen4's wiring of the stack: a connection to several residual streams stands in for each norm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lockstep.shard.model.blocks.ngrams import Ngrams, NgramSpec
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.blocks.streams import Connection, Streams
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.decoder import Decoder, Layer, LayerSpec
from lockstep.shard.model.step import Step

STREAMS = "residual streams"


@dataclass(frozen=True, kw_only=True)
class ConnectedLayerSpec(LayerSpec):
    streams: int
    rank: int  # of the matrices that give a blend's gates
    ngrams: NgramSpec | None = None

    def build(self, b: Builder, residual: Residual) -> Layer:
        return ConnectedLayer(self, b, residual)


class ConnectedLayer(Layer):
    def __init__(self, spec: ConnectedLayerSpec, b: Builder, residual: Residual) -> None:
        assert spec.mixer and spec.mlp
        streams, self.first = b.needs.shared[STREAMS], b.layer == 0
        self.ngrams = Ngrams(spec.ngrams, b.within("ple"), streams) if spec.ngrams else None
        self.to_mixer = Connection(b.within("attn_hyper_connection"), streams, residual)
        self.mixer = spec.mixer.build(b, residual)
        self.mixed = self.mixer.mixed
        self.to_mlp = Connection(b.within("mlp_hyper_connection"), streams, residual)
        self.mlp = spec.mlp.build(b, residual)

    def mix(self, x: Tensor, step: Step) -> Tensor:
        if self.ngrams:
            self.ngrams(x, step, self.first)
        return self.mixer(self.to_mixer(None if self.ngrams else x, step, self.first), step)

    def finish(self, x: Tensor, step: Step) -> Tensor:
        return self.mlp(self.to_mlp(self.mixer.output(x, step), step), step)


class ConnectedDecoder(Decoder):
    def __init__(self, layers: Sequence[LayerSpec], norm: str, b: Builder, residual: Residual) -> None:
        """`norm` names the last connection."""
        first = layers[0]
        assert isinstance(first, ConnectedLayerSpec)
        self.streams = b.shared(STREAMS, lambda: Streams(b, first.streams, first.rank))
        super().__init__(layers, "", b, residual)
        self.to_head = Connection(replace(b, prefix=f"{norm}."), self.streams, residual, last=True)

    def finish(self, step: Step) -> Tensor:
        self.streams.pick(step)
        return self.to_head(self.last.finish(self.picked.pick(self.last.mixed.tensor, step), step), step)
