"""What a model is: a tuple of layer specs, and what its layers share. The decoder knows a model only by these."""

import hashlib
import json
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal

import torch

from lockstep.kernels.layouts import Activation, NormKind, WeightFormat
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.model.names import Names
from lockstep.shard.model.rope import Rope
from lockstep.shard.weights.formats import Formats


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    rope: Rope | None
    window: int | None  # None attends to everything
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    qk_norm_weights: Literal["shared", "by head", "row"] = "shared"  # with "row", one norm spans all heads
    interleaved: bool = False  # rope pairs neighbouring dimensions
    scale: float | None = None  # of scores; None is head_dim ** -0.5
    cap: float | None = None  # the soft cap on scores
    clip: float | None = None  # the hard one on queries, keys and values
    sinks: bool = False
    gated: bool = False  # the sigmoid of a projection multiplies the output
    value_norm: bool = False
    values_are_keys: bool = False  # before their norms and rope
    num_kv_heads: int | None = None  # these two, where they are not the model's
    head_dim: int | None = None
    kv_from: int | None = None  # the earlier layer whose keys and values it reads, having none of its own

    @property
    def norms_rows(self) -> bool:
        return self.qk_norm and self.qk_norm_weights == "row"


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """Gated DeltaNet: linear attention, which keeps a state in place of keys and values."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution before it

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """An MLP, or `num_experts` of them, of which a token passes through `per_token`."""

    width: int
    activation: Activation = Activation.SWIGLU
    bias: bool = False  # on the router too
    num_experts: int | None = None
    per_token: int = 1
    normalize: bool = False  # a token's routing weights sum to one
    sigmoid: bool = False  # they are sigmoids, and a bias helps to rank them
    scale: float = 1.0  # multiplies them
    shared: "MlpSpec | None" = None  # the expert that every token passes through
    shared_weight: bool = False  # which has a routing weight of its own
    own_norms: bool = False  # the router and each kind of expert have their own, and each expert a learned scale


@dataclass(frozen=True)
class LayerInputSpec:
    """Per-layer embeddings: each layer ends by gating in `width` values that follow from the token alone."""

    width: int
    vocab_size: int
    activation: Activation


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec | DeltaSpec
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
    names: Names = field(compare=False)

    norm: NormKind = NormKind.RMS
    norm_bias: bool = False
    zero_centred: bool = False  # a norm multiplies by one plus its weight
    norm_places: Literal["before", "after", "both"] = "before"  # beside attention and the MLP
    parallel: bool = False  # attention and the MLP both read the residual as the layer found it
    residual_scale: float = 1.0  # of what they add to it
    layer_scalars: bool = False  # a learned factor on the residual ends each layer
    layer_inputs: LayerInputSpec | None = None

    embedding_scale: float = 1.0
    embedding_norm: bool = False
    position_offset: int | None = None  # with learned positions, the first one's row
    slopes: tuple[float, ...] | None = None  # ALiBi's, by head
    query_growth: tuple[float, int] | None = None  # (b, n): a query is multiplied by 1 + b * log(1 + position // n)

    head_bias: bool = False
    logit_scale: float = 1.0
    logit_cap: float | None = None

    mtp_layers: int = field(default=0, compare=False)  # that the checkpoint has beside the model
    is_mtp: bool = False  # a token's input is its embedding joined with a model's final state at the token before

    @property
    def dtype(self) -> torch.dtype:
        return self.formats.dtype

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def embedding_format(self) -> WeightFormat:
        """Where the head is tied to it and has 16 bits, one weight can serve both."""
        head = self.formats.head
        return head if self.tied and head.codes == torch.int16 else self.formats.plain

    @property
    def attentions(self) -> list[AttentionSpec]:
        return list(dict.fromkeys(each.attention for each in self.layers if isinstance(each.attention, AttentionSpec)))

    @property
    def delta(self) -> DeltaSpec | None:
        """Of every recurrent layer."""
        return next((layer.attention for layer in self.layers if isinstance(layer.attention, DeltaSpec)), None)

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(attention.rope for attention in self.attentions if attention.rope))

    @property
    def mlps(self) -> list[MlpSpec]:
        return list(dict.fromkeys(mlp for layer in self.layers for mlp in (layer.mlp, layer.mlp.shared) if mlp))

    @property
    def layer_inputs_width(self) -> int:
        """Of all layers' inputs together."""
        return len(self.layers) * self.layer_inputs.width if self.layer_inputs else 0

    @property
    def experts(self) -> MlpSpec | None:
        """Of every layer that has any."""
        return next((layer.mlp for layer in self.layers if layer.mlp.num_experts), None)

    @property
    def sliding_window(self) -> int | None:
        return next((attention.window for attention in self.attentions if attention.window), None)

    @property
    def digest(self) -> str:
        """Names all in the config that decides the bits. Key spellings and the position limit do not."""
        described = json.dumps(_described(replace(self, max_positions=0)), sort_keys=True, default=str)
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def kv_shape(self, attention: AttentionSpec) -> tuple[int, int]:
        """A layer's KV heads, and the size of each of its heads."""
        return attention.num_kv_heads or self.num_kv_heads, attention.head_dim or self.head_dim

    def attended_width(self, attention: AttentionSpec | DeltaSpec) -> int:
        if isinstance(attention, DeltaSpec):
            return attention.value_heads * attention.value_dim
        return self.num_heads * self.kv_shape(attention)[1]

    def check_length(self, max_total_tokens: int) -> None:
        if max_total_tokens <= self.max_positions:
            return
        if any(rope.kind == "dynamic" for rope in self.ropes):
            raise StartupError(
                f"--max-total-tokens is {max_total_tokens}, but dynamic rope scaling is served only up to the model's "
                f"original {self.max_positions} positions, since beyond them an answer would depend on the batch; "
                "lower it, or use linear or yarn scaling"
            )
        stretch = f", or pass --config-override max_position_embeddings={max_total_tokens}"
        raise StartupError(
            f"--max-total-tokens is {max_total_tokens}, but the model has {self.max_positions} positions; "
            f"lower it{stretch if self.position_offset is None else ''}"
        )


def _described(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: _described(getattr(value, field.name)) for field in fields(value) if field.compare}
    return list(map(_described, value)) if isinstance(value, tuple) else value
