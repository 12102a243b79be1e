"""A rank's weights on its device, as the decoder reads them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from lockstep.kernels.layouts import Norm
from lockstep.kernels.ops import Ops
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.tensors import all_sources, layer_sources, outer_sources
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.loader import Linear, Loader
from lockstep.shard.weights.sources import Source


@dataclass(frozen=True, kw_only=True)
class LayerWeights:
    attention_norm: Norm = field(default_factory=Norm)
    qkv: Linear
    qk_norm: Tensor | None = None  # of the kind that `rope_and_store` applies, in place of the next two
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    sinks: Tensor | None = None
    output: Linear
    attention_post_norm: Norm | None = None

    mlp_norm: Norm = field(default_factory=Norm)
    gate_up: Linear
    down: Linear
    mlp_post_norm: Norm | None = None

    router_norm: Norm | None = None
    router: Linear | None = None
    ranking_bias: Tensor | None = None
    expert_scales: Tensor | None = None
    experts_norm: Norm | None = None
    experts_post_norm: Norm | None = None
    shared_gate_up: Linear | None = None
    shared_down: Linear | None = None
    shared_weight: Linear | None = None
    shared_post_norm: Norm | None = None

    input_gate: Linear | None = None
    input_output: Linear | None = None
    input_post_norm: Norm | None = None
    scalar: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class ModelWeights:
    embedding: Linear
    positions: Linear | None = None
    embedding_norm: Norm | None = None
    inputs_embedding: Linear | None = None
    inputs_projection: Linear | None = None
    inputs_norm: Norm = field(default_factory=Norm)
    layers: list[LayerWeights]
    norm: Norm
    head: Linear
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
