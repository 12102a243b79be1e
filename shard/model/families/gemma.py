"""Gemma, from the first to the fourth."""

import math
from collections.abc import Callable
from dataclasses import replace

from lockstep.kernels.layouts import Activation
from lockstep.shard.model.blocks.attention import AttentionSpec
from lockstep.shard.model.blocks.experts import ExpertNames, NormedExpertsSpec
from lockstep.shard.model.blocks.mlp import MlpSpec
from lockstep.shard.model.blocks.residual import FeedForwardSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerNames, LayerSpec
from lockstep.shard.model.families.common import attention, experts, heads, model
from lockstep.shard.model.families.reading import FULL, Config, optional
from lockstep.shard.model.heads.language_model import LanguageModelSpec
from lockstep.shard.model.inputs.per_layer import GatedLayerSpec, PerLayerSpec
from lockstep.shard.model.inputs.tokens import TokensSpec
from lockstep.shard.model.spec import ModelSpec

NAMES = LayerNames(mlp_norm="pre_feedforward_layernorm")


def gemma(c: Config) -> ModelSpec:
    c.require("hidden_act", "gelu_pytorch_tanh", "gelu")  # its configs say `gelu`, and mean the approximation
    geglu = MlpSpec(c.integer("intermediate_size"), Activation.GEGLU_TANH)
    return _model(c, lambda c: LayerSpec(attention(c, c.flag("attention_bias")), geglu))


def gemma2(c: Config) -> ModelSpec:
    cap = optional(c, "attn_logit_softcapping")
    return _capped(c, lambda c: LayerSpec(replace(_attention(c), cap=cap), _mlp(c), NAMES, norms="both"))


def gemma3(c: Config) -> ModelSpec:
    def layer(c: Config) -> LayerSpec:
        return LayerSpec(replace(_attention(c), qk_norm="shared", sees_ahead=True), _mlp(c), NAMES, norms="both")

    return _capped(c, layer)


def gemma4(c: Config) -> ModelSpec:
    return _gemma4(c, c.integer("hidden_size_per_layer_input", 0, minimum=0), c.flag("enable_moe_block"))


def gemma4_unified(c: Config) -> ModelSpec:
    return _gemma4(c, width=0, has_experts=False)


def _gemma4(c: Config, width: int, has_experts: bool) -> ModelSpec:
    """`width` is that of the per-layer embeddings."""

    def layer(c: Config) -> LayerSpec:
        mixer = _gemma4_attention(c)
        activation = c.activation("hidden_activation", gated=False) if width else Activation.NONE
        dense = _mlp(c, 2 if c.flag("use_double_wide_mlp") and mixer.kv_from is not None else 1)
        feed_forward = _gemma4_experts(c, dense) if has_experts else dense
        return GatedLayerSpec(mixer, feed_forward, NAMES, norms="both", width=width, activation=activation)

    spec = replace(_capped(c, layer), norm=NormSpec(c.number("rms_norm_eps")))
    if not width:
        return spec
    vocab_size = c.integer("vocab_size_per_layer_input", minimum=spec.vocab_size)
    pad_id = c.integer("pad_token_id", 0, minimum=0, maximum=vocab_size - 1)
    return replace(spec, input=PerLayerSpec(width, vocab_size, pad_id, scale=math.sqrt(spec.hidden_size)))


def _model(c: Config, layer: Callable[[Config], LayerSpec]) -> ModelSpec:
    c.require("use_bidirectional_attention", False, "vision")
    spec = model(c, layer, NormSpec(c.number("rms_norm_eps"), zero_centred=True))
    return replace(spec, input=TokensSpec(scale=math.sqrt(spec.hidden_size)))


def _capped(c: Config, layer: Callable[[Config], LayerSpec]) -> ModelSpec:
    return replace(_model(c, layer), head=LanguageModelSpec(cap=optional(c, "final_logit_softcapping")))


def _attention(c: Config) -> AttentionSpec:
    scale = 1 / math.sqrt(c.number("query_pre_attn_scalar"))
    return replace(attention(c, c.flag("attention_bias"), c.window_by_type()), scale=scale)


def _mlp(c: Config, times: int = 1) -> MlpSpec:
    return MlpSpec(times * c.integer("intermediate_size"), c.activation("hidden_activation"))


def _gemma4_attention(c: Config) -> AttentionSpec:
    keys_serve = c.flag("attention_k_eq_v")
    num_kv_heads = _own_size(c, "num_key_value_heads", "num_global_key_value_heads" if keys_serve else None)
    spec = heads(c, num_kv_heads, _own_size(c, "head_dim", "global_head_dim"), c.flag("attention_bias"))
    return replace(
        spec,
        window=c.window_by_type(),
        rope=c.rope(spec.head_dim),
        scale=1.0,
        qk_norm="shared",
        value_norm=True,
        values_are_keys=keys_serve and c.layer_type == FULL,
        kv_from=_kv_from(c),
        sees_ahead=c.layer_type != FULL,  # if the config says so: the step has no lookaheads otherwise
    )


def _own_size(c: Config, key: str, older_key: str | None) -> int:
    """A size in which a layer may differ from the model."""
    if c.has("per_layer_config"):
        layers = c.child("per_layer_config")
        own = next((layers.child(name) for name in layers.values if name.isdecimal() and int(name) == c.layer), c)
        return own.integer(key, c.integer(key))
    return c.integer(older_key if c.layer_type == FULL and older_key and c.has(older_key) else key)


def _kv_from(c: Config) -> int | None:
    """The last layers read the cache of the last layer of their type that has one."""
    owners = c.items("layer_types", str)[: c.integer("num_hidden_layers") - c.integer("num_kv_shared_layers", 0, 0)]
    if c.layer < len(owners):
        return None
    if c.layer_type not in owners or c.integer("num_kv_shared_layers") >= c.integer("num_hidden_layers"):
        raise c.invalid("num_kv_shared_layers", "few enough to leave a layer of each type with a cache of its own")
    return max(index for index, kind in enumerate(owners) if kind == c.layer_type)


def _gemma4_experts(c: Config, shared: MlpSpec) -> FeedForwardSpec:
    routed = experts(c, "num_experts", "moe_intermediate_size", "top_k_experts", shared.activation)
    names = ExpertNames("router.proj", "experts.gate_up_proj", "experts.down_proj")
    return NormedExpertsSpec(replace(routed, expert_scales=True, names=names), shared)
