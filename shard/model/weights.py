"""A rank's weights on its device, as the decoder reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lockstep.kernels.ops import Ops
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.tensors import all_sources, layer_sources, outer_sources
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.loader import Linear, Loader
from lockstep.shard.weights.sources import Source


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor
    qkv: Linear
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    qk_norm: Tensor | None = None
    router: Linear | None = None


@dataclass(frozen=True)
class ModelWeights:
    embedding: Linear
    norm: Tensor
    head: Linear
    layers: list[LayerWeights]
    digest: str  # of the checkpoint, so equal on every rank


def load_weights(partition: Partition, path: str | Path, ops: Ops) -> ModelWeights:
    sources = all_sources(partition)
    with Checkpoint(Path(path)) as checkpoint, checkpoint.hashing() as digest:
        loader = Loader(checkpoint, sources, partition.config.formats.published, ops)
        loaded = {source: loader.load(source) for source in sources}
        return assemble(partition, loaded.__getitem__, digest())


def assemble(partition: Partition, weight_of: Callable[[Source], Any], digest: str) -> ModelWeights:
    def weights_of(sources: dict[str, Source]) -> dict[str, Any]:
        return {role: weight_of(source) for role, source in sources.items()}

    layers = (layer_sources(partition, index) for index in range(len(partition.config.layers)))
    return ModelWeights(
        **weights_of(outer_sources(partition)),
        layers=[LayerWeights(**weights_of(layer)) for layer in layers],
        digest=digest,
    )
