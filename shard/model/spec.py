"""What a model is: a tuple of layer specs, and what its layers share. The decoder knows a model only by these.

Give a new field the default that the older families have, so that their fingerprints stay as they are.
"""

import hashlib
import json
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.model.rope import Rope
from lockstep.shard.weights.formats import Formats


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    rope: Rope
    window: int | None  # None attends to everything
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    kv_from: int | None = None  # the earlier layer whose keys and values it reads, having none of its own


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """A gated MLP, or `num_experts` of them, of which a token passes through `per_token`."""

    width: int
    bias: bool = False
    num_experts: int | None = None
    per_token: int = 1
    normalize: bool = False  # a token's routing weights sum to one


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    layers: tuple[LayerSpec, ...]
    vocab_size: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    tied: bool
    max_positions: int
    formats: Formats

    @property
    def dtype(self) -> torch.dtype:
        return self.formats.dtype

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(layer.attention.rope for layer in self.layers))

    @property
    def mlps(self) -> list[MlpSpec]:
        return list(dict.fromkeys(layer.mlp for layer in self.layers))

    @property
    def experts(self) -> MlpSpec | None:
        """Of every layer that has any."""
        return next((layer.mlp for layer in self.layers if layer.mlp.num_experts), None)

    @property
    def sliding_window(self) -> int | None:
        return next((layer.attention.window for layer in self.layers if layer.attention.window), None)

    @property
    def digest(self) -> str:
        """Names all in the config that decides the bits. Key spellings and the position limit do not."""
        described = json.dumps(_described(replace(self, max_positions=0)), sort_keys=True, default=str)
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def check_length(self, max_total_tokens: int) -> None:
        if max_total_tokens <= self.max_positions:
            return
        if any(rope.kind == "dynamic" for rope in self.ropes):
            raise StartupError(
                f"--max-total-tokens is {max_total_tokens}, but dynamic rope scaling is served only up to the model's "
                f"original {self.max_positions} positions, since beyond them an answer would depend on the batch; "
                "lower it, or use linear or yarn scaling"
            )
        raise StartupError(
            f"--max-total-tokens is {max_total_tokens}, but the model has {self.max_positions} positions; "
            f"lower it, or pass --config-override max_position_embeddings={max_total_tokens}"
        )


def _described(value: Any) -> Any:
    """As JSON, without the fields that have their defaults."""
    if is_dataclass(value):
        given = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: _described(each) for field, each in given if each != field.default}
    return list(map(_described, value)) if isinstance(value, tuple) else value
