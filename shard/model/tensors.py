"""Which of a checkpoint's tensors make up each of a rank's weights, and in what type. Known from the config alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lockstep.shard.model.config import FAMILIES, MLP_NAMES
from lockstep.shard.model.partition import Partition
from lockstep.shard.weights.formats import FP8, NARROW_DTYPES

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class Rows:
    """Some of the outputs of one of the checkpoint's modules."""

    module: str
    total: int
    taken: range


@dataclass(frozen=True)
class Matrix:
    """Rows of several modules, end to end: for experts, one expert's after another's."""

    parts: Sequence[Rows]
    stored_width: int
    columns: range
    dtype: torch.dtype
    num_experts: int | None = None
    bias: bool = False
    gated: bool = False
    published: bool = False  # the checkpoint holds it as fp8
    scale_block: int | None = None

    @property
    def height(self) -> int:
        return sum(len(part.taken) for part in self.parts)

    @property
    def scales_per_row(self) -> int:
        if self.dtype not in NARROW_DTYPES.values():
            return 0
        return -(-len(self.columns) // self.scale_block) if self.scale_block else 1


@dataclass(frozen=True)
class LayerMatrices:
    qkv: Matrix
    output: Matrix
    gate_up: Matrix
    down: Matrix
    router: Matrix | None


def layer_matrices(partition: Partition, index: int) -> LayerMatrices:
    config, layer = partition.config, f"model.layers.{index}"
    hidden, query, kv = config.hidden_size, config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    qkv = [
        Rows(f"{layer}.self_attn.q_proj", query, partition.query),
        Rows(f"{layer}.self_attn.k_proj", kv, partition.kv),
        Rows(f"{layer}.self_attn.v_proj", kv, partition.kv),
    ]
    output = [Rows(f"{layer}.self_attn.o_proj", hidden, partition.hidden)]

    mlps, (gate, up, down), width, count, router = [f"{layer}.mlp"], MLP_NAMES, config.intermediate_size, None, None
    if config.experts and config.has_experts(index):
        family, width, count = FAMILIES[config.family], config.experts.intermediate_size, config.experts.count
        mlps = [f"{layer}.{family.experts_module}.experts.{expert}" for expert in range(count)]
        gate, up, down = family.expert_names
        # Every rank routes for itself, and never with narrow weights: a small error there picks another expert.
        scores = Rows(f"{layer}.{family.experts_module}.gate", count, range(count))
        router = Matrix([scores], hidden, range(hidden), config.dtype)
    inner = partition.columns(width)
    gate_ups = [Rows(f"{mlp}.{name}", width, inner) for mlp in mlps for name in (gate, up)]
    downs = [Rows(f"{mlp}.{down}", hidden, partition.hidden) for mlp in mlps]
    return LayerMatrices(
        qkv=_projection(partition, qkv, hidden, config.qkv_bias),
        output=_projection(partition, output, query, config.output_bias),
        gate_up=replace(_projection(partition, gate_ups, hidden, config.mlp_bias, count), gated=True),
        down=_projection(partition, downs, width, config.mlp_bias, count),
        router=router,
    )


def embedding_matrix(partition: Partition) -> Matrix:
    config = partition.config
    rows = Rows(EMBEDDING, config.vocab_size, range(config.vocab_size))
    return Matrix([rows], config.hidden_size, partition.hidden, config.dtype)


def head_matrix(partition: Partition) -> Matrix:
    """Equal to the embedding's when tied, unquantized and on one rank: then one weight serves as both."""
    config = partition.config
    rows = Rows(EMBEDDING if config.tied else HEAD, config.vocab_size, partition.vocab)
    return Matrix([rows], config.hidden_size, range(config.hidden_size), config.projection_dtype)


def all_matrices(partition: Partition) -> list[Matrix]:
    embedding, head = embedding_matrix(partition), head_matrix(partition)
    layers = (layer_matrices(partition, index) for index in range(partition.config.num_layers))
    inner = [matrix for layer in layers for matrix in vars(layer).values() if matrix]
    return [embedding, *inner] if head == embedding else [embedding, *inner, head]


def _projection(
    partition: Partition, parts: list[Rows], width: int, bias: bool, num_experts: int | None = None
) -> Matrix:
    config = partition.config
    scheme = config.published_fp8
    if scheme and all(scheme.covers(part.module) for part in parts):
        scale_block = scheme.block[1] if scheme.block else None
        return Matrix(parts, width, range(width), FP8, num_experts, bias, published=True, scale_block=scale_block)
    return Matrix(parts, width, range(width), config.projection_dtype, num_experts, bias)
