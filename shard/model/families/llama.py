"""Llama, and the families that keep its layout."""

from collections.abc import Callable
from dataclasses import replace

from lockstep.kernels.layouts import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, NormKind
from lockstep.shard.model.blocks.attention import AttentionNames, AttentionSpec
from lockstep.shard.model.blocks.experts import ExpertNames
from lockstep.shard.model.blocks.mlp import MlpNames
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerNames, LayerSpec
from lockstep.shard.model.families.common import attention, experts, mlp, model
from lockstep.shard.model.families.reading import SLIDING, Config
from lockstep.shard.model.heads.language_model import LanguageModelSpec
from lockstep.shard.model.spec import ModelSpec

FUSED_GATE = MlpNames(up="gate_up_proj", gate=None)


def llama(c: Config) -> ModelSpec:
    return model(c, lambda c: LayerSpec(attention(c, c.flag("attention_bias")), mlp(c, c.flag("mlp_bias"))))


def mistral(c: Config) -> ModelSpec:
    window = Config.window_by_type if c.has("layer_types") else Config.window
    return model(c, lambda c: LayerSpec(attention(c, window=window(c)), mlp(c)))


def ministral3(c: Config) -> ModelSpec:
    growth = query_growth(c)
    return model(c, lambda c: LayerSpec(replace(attention(c, window=c.window()), query_growth=growth), mlp(c)))


def query_growth(c: Config) -> tuple[float, int] | None:
    if not (rope := c.child("rope_scaling")).values.get("llama_4_scaling_beta"):
        return None
    return rope.number("llama_4_scaling_beta"), rope.integer("original_max_position_embeddings")


def mixtral(c: Config) -> ModelSpec:
    apart = MlpNames("block_sparse_moe.experts.{expert}", gate="w1", up="w3", down="w2")
    routed = replace(experts(c), names=ExpertNames(("block_sparse_moe.gate", "mlp.gate"), apart=apart))
    return model(c, lambda c: LayerSpec(attention(c, window=c.window()), routed))


def smollm3(c: Config) -> ModelSpec:
    def layer(c: Config) -> LayerSpec:
        mixer = attention(c, c.flag("attention_bias"), c.window_by_type())
        has_rope = c.by_layer("no_rope_layers", int)
        return LayerSpec(mixer if has_rope else replace(mixer, rope=None), mlp(c, c.flag("mlp_bias")))

    return model(c, layer)


def olmo2(c: Config, window: Callable[[Config], int | None] = lambda c: None) -> ModelSpec:
    def layer(c: Config) -> LayerSpec:
        return LayerSpec(
            replace(attention(c, c.flag("attention_bias"), window(c)), qk_norm="row"), mlp(c), norms="post"
        )

    return model(c, layer)


def olmo3(c: Config) -> ModelSpec:
    return olmo2(c, Config.window_by_type)


def phi3(c: Config) -> ModelSpec:
    mixer = replace(attention(c, window=c.window(), partial_rope=True), names=AttentionNames(fused="qkv_proj"))
    return model(c, lambda c: LayerSpec(mixer, replace(mlp(c), names=FUSED_GATE)))


def glm4(c: Config) -> ModelSpec:
    mixer = replace(attention(c, partial_rope=True), qkv_bias=c.flag("attention_bias"), interleaved=True)
    names = LayerNames(mixer_post_norm="post_self_attn_layernorm", mlp_post_norm="post_mlp_layernorm")
    return model(c, lambda c: LayerSpec(mixer, replace(mlp(c), names=FUSED_GATE), names, norms="both"))


def gpt_oss(c: Config) -> ModelSpec:
    c.require("swiglu_alpha", SWIGLU_ALPHA)
    c.require("swiglu_limit", SWIGLU_LIMIT)
    names = ExpertNames("mlp.router", transposed=True)
    routed = replace(experts(c, activation=Activation.CLAMPED_SWIGLU), bias=True, names=names)

    def layer(c: Config) -> LayerSpec:
        return LayerSpec(replace(attention(c, c.flag("attention_bias"), c.window_by_type()), sinks=True), routed)

    return model(c, layer)


def cohere(c: Config) -> ModelSpec:
    qk_norm = c.flag("use_qk_norm")
    return _cohere(c, lambda c, mixer: replace(mixer, qk_norm="by head" if qk_norm else None))


def cohere2(c: Config) -> ModelSpec:
    def vary(c: Config, mixer: AttentionSpec) -> AttentionSpec:
        return replace(mixer, window=c.window_by_type(), rope=mixer.rope if c.layer_type == SLIDING else None)

    return _cohere(c, vary)


def _cohere(c: Config, vary: Callable[[Config, AttentionSpec], AttentionSpec]) -> ModelSpec:
    def layer(c: Config) -> LayerSpec:
        mixer = vary(c, replace(attention(c, c.flag("attention_bias")), interleaved=True))
        return LayerSpec(mixer, mlp(c), LayerNames(mlp_norm="input_layernorm"), parallel=True)

    norm = NormSpec(c.number("layer_norm_eps"), NormKind.LAYER)
    return replace(model(c, layer, norm), head=LanguageModelSpec(scale=c.number("logit_scale")))
