"""A rank's weights on its device, as the decoder reads them."""

from collections.abc import Mapping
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
    kv_equalizers: Tensor | None = None
    sinks: Tensor | None = None
    delta_gates: Linear | None = None
    delta_taps: Tensor | None = None
    delta_rates: Tensor | None = None
    delta_norm: Norm | None = None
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
    mtp_embedding_norm: Norm = field(default_factory=Norm)
    mtp_state_norm: Norm = field(default_factory=Norm)
    mtp_join: Linear | None = None
    layers: list[LayerWeights]
    norm: Norm
    head: Linear
    digest: str  # of the checkpoint that they were first loaded from, so equal on every rank
    by_source: Mapping[Source, Any]


def load_weights(partition: Partition, path: str | Path, ops: Ops) -> ModelWeights:
    with Checkpoint(Path(path)) as checkpoint, checkpoint.hashing() as digest:
        return assemble(partition, _load(partition, checkpoint, ops, {}), digest())


def load_draft_weights(partition: Partition, path: str | Path, ops: Ops, target: ModelWeights) -> ModelWeights:
    """They decide no answer, so they have no digest. An MTP head shares its model's embedding and head."""
    with Checkpoint(Path(path)) as checkpoint:
        return assemble(
            partition, _load(partition, checkpoint, ops, target.by_source if partition.config.is_mtp else {}), ""
        )


def _load(partition: Partition, checkpoint: Checkpoint, ops: Ops, known: Mapping[Source, Any]) -> dict[Source, Any]:
    sources = [source for source in all_sources(partition) if source not in known]
    loader = Loader(checkpoint, sources, partition.config.formats.published)
    return {**known, **{source: loader.load(source, ops) for source in sources}}


def assemble(partition: Partition, loaded: Mapping[Source, Any], digest: str) -> ModelWeights:
    def weights_of(sources: dict[str, Source]) -> dict[str, Any]:
        return {role: loaded[source] for role, source in sources.items()}

    layers = [
        LayerWeights(**weights_of(layer_sources(partition, index))) for index in range(len(partition.config.layers))
    ]
    return ModelWeights(**weights_of(outer_sources(partition)), layers=layers, digest=digest, by_source=loaded)
