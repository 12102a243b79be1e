"""Reads config.json, with the flags that change it, into a `ModelSpec`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.kernels.layouts import MAX_HEAD_DIM
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json
from lockstep.proto.settings import ModelSettings
from lockstep.shard.config_fields import Fields, with_overrides
from lockstep.shard.model.families import FAMILIES, Family
from lockstep.shard.model.rope import read_rope
from lockstep.shard.model.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec
from lockstep.shard.weights.checkpoint import WIDE_DTYPES, stored_dtype
from lockstep.shard.weights.formats import Formats
from lockstep.shard.weights.published import read_scheme

log = logging.getLogger(__name__)

MAX_LAYERS = 1024
MAX_EXPERTS = 1024
DTYPES_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in WIDE_DTYPES.values()}


def load_config(settings: ModelSettings) -> ModelSpec:
    stored = read_json(Path(settings.path) / "config.json")
    name = Fields(with_overrides(stored, settings.config_overrides)).text("model_type")
    if name not in FAMILIES:
        raise StartupError(f"the model type {name!r} is not supported yet; choose a model of {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    overrides = _one_spelling(settings.config_overrides)
    fields = Fields({**with_overrides({**family.defaults, **_one_spelling(stored)}, overrides), **family.fixed})
    config = _read_config(name, fields, settings)
    eos_ids = overrides.get("eos_token_id") or []
    eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]
    if not all(type(token) is int and 0 <= token < config.vocab_size for token in eos_ids):
        raise fields.invalid("eos_token_id", f"a token id below {config.vocab_size}, or a list of them")
    for key in sorted({key.partition(".")[0] for key in overrides} - (fields.asked - set(family.fixed))):
        if key not in ("model_type", "eos_token_id"):  # the router reads the second
            log.warning("--config-override %s has no effect on this %s model", key, name)
    return config


def _read_config(name: str, fields: Fields, settings: ModelSettings) -> ModelSpec:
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
    bias = fields.flag("attention_bias")
    attentions = [
        AttentionSpec(
            rope=rope, window=window, qkv_bias=family.qkv_bias or bias, output_bias=bias, qk_norm=family.qk_norm
        )
        for window in _read_windows(fields, num_layers)
    ]
    return ModelSpec(
        family=name,
        layers=tuple(map(LayerSpec, attentions, _read_mlps(fields, family, num_layers))),
        vocab_size=fields.integer("vocab_size"),
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        tied=fields.flag("tie_word_embeddings"),
        max_positions=max_positions,
        formats=_read_formats(fields, settings),
    )


def _read_formats(fields: Fields, settings: ModelSettings) -> Formats:
    published = read_scheme(fields.child("quantization_config"))
    if published and settings.quantize == "int8":
        raise StartupError("the checkpoint is already quantized to fp8; leave out --quantize int8")
    dtype = DTYPES_BY_NAME.get(settings.dtype or fields.text("dtype", "")) or stored_dtype(Path(settings.path))
    return Formats(dtype, settings.quantize, published)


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


def _read_mlps(fields: Fields, family: Family, num_layers: int) -> list[MlpSpec]:
    dense = MlpSpec(width=fields.integer("intermediate_size"), bias=fields.flag("mlp_bias"))
    if not family.experts:
        return [dense] * num_layers
    count, per_token = fields.integer("num_experts", maximum=MAX_EXPERTS), fields.integer("num_experts_per_tok")
    if per_token > count:
        raise fields.invalid("num_experts_per_tok", f"at most the {count} experts")
    width = fields.integer("moe_intermediate_size", dense.width)
    experts = MlpSpec(width=width, num_experts=count, per_token=per_token, normalize=fields.flag("norm_topk_prob"))
    only_dense, step = fields.items("mlp_only_layers", int), fields.integer("decoder_sparse_step", 1)
    return [dense if layer in only_dense or (layer + 1) % step else experts for layer in range(num_layers)]
