"""What a model is, read from config.json. Families are data; the tests hold each reading against transformers'."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json
from lockstep.proto.settings import ModelSettings
from lockstep.shard.config_fields import Fields, with_overrides
from lockstep.shard.model.rope import Rope, read_rope
from lockstep.shard.weights.checkpoint import WIDE_DTYPES, stored_dtype
from lockstep.shard.weights.formats import NARROW_DTYPES, Fp8Scheme, read_scheme

log = logging.getLogger(__name__)

MAX_HEAD_DIM = 256
MAX_LAYERS = 1024
MAX_EXPERTS = 1024
DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in WIDE_DTYPES.values()}
MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Family:
    """How a `model_type` differs from Llama."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' values for keys that a config leaves out
    fixed: Mapping[str, Any] = field(default_factory=dict)  # values that hold whatever a config says
    qkv_bias: bool = False  # even without `attention_bias`
    qk_norm: bool = False
    experts_module: str | None = None
    expert_names: tuple[str, str, str] = MLP_NAMES


_NO_BIAS = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_WINDOW_EVERYWHERE = {"max_window_layers": 0, "layer_types": None}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES = {
    "llama": Family(defaults={"max_position_embeddings": 2048}, fixed={"use_sliding_window": False}),
    "mistral": Family(
        defaults=_MISTRAL | {"sliding_window": 4096},
        fixed=_NO_BIAS | {"use_sliding_window": True, "max_window_layers": 0},
    ),
    "mixtral": Family(
        defaults=_MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2},
        fixed=_NO_BIAS | _WINDOW_EVERYWHERE | {"use_sliding_window": True, "norm_topk_prob": True},
        experts_module="block_sparse_moe",
        expert_names=("w1", "w3", "w2"),
    ),
    "qwen2": Family(defaults=_QWEN, fixed=_NO_BIAS, qkv_bias=True),
    "qwen3": Family(defaults=_QWEN | {"head_dim": 128}, fixed={"mlp_bias": False}, qk_norm=True),
    "qwen3_moe": Family(
        defaults=_QWEN
        | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        fixed=_WINDOW_EVERYWHERE | {"mlp_bias": False},
        qk_norm=True,
        experts_module="mlp",
    ),
}


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    intermediate_size: int
    normalize: bool  # a token's shares sum to one
    layers: tuple[int, ...]  # the others have a dense MLP


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    max_positions: int
    windows: tuple[int | None, ...]  # one a layer; None attends to everything
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    experts: Experts | None
    dtype: torch.dtype  # of the matrices that are not quantized
    quantize: Literal["fp8", "int8"] | None  # applied at load
    published_fp8: Fp8Scheme | None  # already applied to the checkpoint

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def quantization(self) -> str | None:
        return "fp8" if self.published_fp8 else self.quantize

    @property
    def projection_dtype(self) -> torch.dtype:
        """Of the head, and of each projection that was not published as fp8."""
        return NARROW_DTYPES[self.quantize] if self.quantize else self.dtype

    @property
    def sliding_window(self) -> int | None:
        return next((window for window in self.windows if window), None)

    @property
    def digest(self) -> str:
        """Names all in the config that decides the bits. Key spellings and the position limit do not."""
        return hashlib.sha256(repr(replace(self, max_positions=0)).encode()).hexdigest()[:16]

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def check_length(self, max_total_tokens: int) -> None:
        if max_total_tokens <= self.max_positions:
            return
        if self.rope.kind == "dynamic":
            raise StartupError(
                f"--max-total-tokens is {max_total_tokens}, but dynamic rope scaling is served only up to the model's "
                f"original {self.max_positions} positions, since beyond them an answer would depend on the batch; "
                "lower it, or use linear or yarn scaling"
            )
        raise StartupError(
            f"--max-total-tokens is {max_total_tokens}, but the model has {self.max_positions} positions; "
            f"lower it, or pass --config-override max_position_embeddings={max_total_tokens}"
        )


def load_config(settings: ModelSettings) -> ModelConfig:
    stored = read_json(Path(settings.path) / "config.json")
    name = Fields(with_overrides(stored, settings.config_overrides)).text("model_type")
    if name not in FAMILIES:
        raise StartupError(f"the model type {name!r} is not supported yet; choose a model of {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    overrides = _one_spelling(settings.config_overrides)
    fields = Fields({**with_overrides({**family.defaults, **_one_spelling(stored)}, overrides), **family.fixed})
    config = _read_config(name, fields, settings)
    for key in sorted({key.partition(".")[0] for key in overrides} - (fields.asked - set(family.fixed))):
        if key != "model_type" and not key.endswith("_token_id"):  # the router reads those
            log.warning("--config-override %s has no effect on this %s model", key, name)
    return config


def _read_config(name: str, fields: Fields, settings: ModelSettings) -> ModelConfig:
    _check_architecture(fields)
    family = FAMILIES[name]
    hidden_size, num_layers = fields.integer("hidden_size"), fields.integer("num_hidden_layers", maximum=MAX_LAYERS)
    num_heads = fields.integer("num_attention_heads")
    num_kv_heads = fields.integer("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of the {num_heads} attention heads")
    head_dim = fields.integer("head_dim", hidden_size // num_heads)
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        raise fields.invalid("head_dim", f"even and at most {MAX_HEAD_DIM}, not {head_dim}")

    rope, max_positions = read_rope(fields)
    published_fp8 = read_scheme(fields.child("quantization_config"))
    if published_fp8 and settings.quantize == "int8":
        raise StartupError("the checkpoint is already quantized to fp8; leave out --quantize int8")
    return ModelConfig(
        family=name,
        vocab_size=fields.integer("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=fields.integer("intermediate_size"),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        rope=rope,
        max_positions=max_positions,
        windows=_read_windows(fields, num_layers),
        qkv_bias=family.qkv_bias or fields.flag("attention_bias"),
        output_bias=fields.flag("attention_bias"),
        mlp_bias=fields.flag("mlp_bias"),
        qk_norm=family.qk_norm,
        tied=fields.flag("tie_word_embeddings"),
        experts=_read_experts(fields, num_layers) if family.experts_module else None,
        dtype=DTYPES_BY_NAME.get(settings.dtype or fields.text("dtype", "")) or stored_dtype(Path(settings.path)),
        quantize=settings.quantize,
        published_fp8=published_fp8,
    )


def _one_spelling(values: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a config, or overrides of one, to one set of keys, so that either spelling overrides the other."""
    renamed = {"torch_dtype": "dtype", "num_local_experts": "num_experts", "rope_parameters": "rope_scaling"}
    result: dict[str, Any] = {}
    for key, value in values.items():
        head, dot, rest = key.partition(".")
        head = renamed.get(head, head)
        if head == "rope_scaling" and rest == "type":
            rest = "rope_type"
        key = "rope_theta" if (head, rest) == ("rope_scaling", "rope_theta") else head + dot + rest
        if value is not None or key not in result:
            result[key] = value
    if isinstance(scaling := values.get("rope_scaling") or result.get("rope_scaling"), dict):
        result["rope_scaling"] = scaling = dict(scaling)
        if scaling.get("rope_theta") is not None:
            result["rope_theta"] = scaling.pop("rope_theta")
    return result


def _check_architecture(fields: Fields) -> None:
    architectures = fields.items("architectures", str)
    if architectures and not any(name.endswith("ForCausalLM") for name in architectures):
        raise StartupError(f"the architecture {architectures[0]!r} does not generate text; choose a ForCausalLM model")
    if fields.text("hidden_act", "silu") not in ("silu", "swish"):
        raise fields.invalid("hidden_act", "silu")


def _read_windows(fields: Fields, num_layers: int) -> tuple[int | None, ...]:
    if not (fields.flag("use_sliding_window") and fields.has("sliding_window")):
        return (None,) * num_layers
    window = fields.integer("sliding_window")
    if kinds := fields.items("layer_types", str):
        if len(kinds) < num_layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
            raise fields.invalid("layer_types", f"full_attention or sliding_attention for each of {num_layers} layers")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds[:num_layers])
    first = fields.integer("max_window_layers", minimum=0)
    return tuple(window if layer >= first else None for layer in range(num_layers))


def _read_experts(fields: Fields, num_layers: int) -> Experts | None:
    count, per_token = fields.integer("num_experts", maximum=MAX_EXPERTS), fields.integer("num_experts_per_tok")
    if per_token > count:
        raise fields.invalid("num_experts_per_tok", f"at most the {count} experts")
    dense, step = fields.items("mlp_only_layers", int), fields.integer("decoder_sparse_step", 1)
    layers = tuple(layer for layer in range(num_layers) if layer not in dense and (layer + 1) % step == 0)
    width = fields.integer("moe_intermediate_size", fields.integer("intermediate_size"))
    return Experts(count, per_token, width, fields.flag("norm_topk_prob"), layers) if layers else None
