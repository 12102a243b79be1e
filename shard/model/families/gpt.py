"""The families with LayerNorm and an ungated MLP: GPT-2 and its heirs."""

import math
from collections.abc import Callable
from dataclasses import replace

from lockstep.kernels.layouts import Activation, NormKind
from lockstep.shard.model.blocks.attention import AttentionNames
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerNames, LayerSpec
from lockstep.shard.model.families.common import attention, heads, model
from lockstep.shard.model.families.reading import Config, optional
from lockstep.shard.model.heads.language_model import LanguageModelSpec
from lockstep.shard.model.inputs.tokens import LearnedPositionsSpec, TokensSpec
from lockstep.shard.model.rope import Rope, alibi_slopes
from lockstep.shard.model.spec import ModelNames, ModelSpec

GPT2 = ModelNames("transformer.wte", "transformer.h", "transformer.ln_f")
GPT2_NORMS, GPT2_MLP = LayerNames("ln_1", "ln_2"), MlpNames(up="c_fc", down="c_proj")
BLOOM = replace(GPT2, embedding="transformer.word_embeddings")
BLOOM_ATTENTION = AttentionNames("self_attention", "dense", "query_key_value", grouped=True)
BLOOM_MLP = MlpNames(up="dense_h_to_4h", down="dense_4h_to_h")
ONE_NORM = LayerNames(mlp_norm="input_layernorm")


def gpt2(c: Config) -> ModelSpec:
    def layer(c: Config) -> LayerSpec:
        mixer = replace(heads(c, bias=True), names=AttentionNames("attn", "c_proj", "c_attn"))
        scale = 1 / math.sqrt(mixer.head_dim) if c.flag("scale_attn_weights") else 1.0
        scale /= c.layer + 1 if c.flag("scale_attn_by_inverse_layer_idx") else 1
        return LayerSpec(replace(mixer, scale=scale), _gpt_mlp(c, GPT2_MLP), GPT2_NORMS)

    return _learned(c, layer, replace(GPT2, transposed=True), _norm(c), LearnedPositionsSpec("transformer.wpe"))


def gpt_bigcode(c: Config) -> ModelSpec:
    mixer = heads(c, 1 if c.flag("multi_query") else None, bias=True)
    names = AttentionNames("attn", "c_proj", "c_attn", grouped=True)
    mixer = replace(mixer, scale=None if c.flag("scale_attn_weights") else 1.0, names=names)
    layer = LayerSpec(mixer, _gpt_mlp(c, GPT2_MLP), GPT2_NORMS)
    return _learned(c, lambda c: layer, GPT2, _norm(c), LearnedPositionsSpec("transformer.wpe"))


def opt(c: Config) -> ModelSpec:
    c.require("do_layer_norm_before", True)
    c.require("_remove_final_layer_norm", False)
    c.require("layer_norm_elementwise_affine", True)
    c.require("word_embed_proj_dim", c.integer("hidden_size"))
    bias, activation = c.flag("enable_bias"), c.activation("activation_function", gated=False)
    layer = LayerSpec(
        replace(heads(c, bias=bias), names=AttentionNames(output="out_proj")),
        MlpSpec(c.integer("ffn_dim"), activation, bias, MlpNames("", "fc1", "fc2")),
        LayerNames("self_attn_layer_norm", "final_layer_norm"),
    )
    names = ModelNames("model.decoder.embed_tokens", "model.decoder.layers", "model.decoder.final_layer_norm")
    positions = LearnedPositionsSpec("model.decoder.embed_positions", first_row=2)
    return _learned(c, lambda c: layer, names, NormSpec(1e-5, NormKind.LAYER, bias=True), positions)


def gptj(c: Config) -> ModelSpec:
    mixer = replace(heads(c), interleaved=True, names=AttentionNames("attn", "out_proj"))
    mixer = replace(mixer, rope=Rope("default", 10_000.0, dim=c.integer("rotary_dim", maximum=mixer.head_dim)))
    layer = LayerSpec(
        mixer, _gpt_mlp(c, MlpNames(up="fc_in", down="fc_out")), LayerNames("ln_1", "ln_1"), parallel=True
    )
    spec = model(c, lambda c: layer, _norm(c), c.integer("max_position_embeddings"))
    return replace(spec, names=GPT2, head=LanguageModelSpec(bias=True))


def starcoder2(c: Config) -> ModelSpec:
    layer = LayerSpec(attention(c, c.flag("use_bias"), c.window()), _mlp(c, GPT2_MLP, c.flag("use_bias")))
    return model(c, lambda c: layer, _norm(c, "norm_epsilon"))


def gpt_neox(c: Config) -> ModelSpec:
    mixer = replace(heads(c, bias=c.flag("attention_bias")), names=replace(BLOOM_ATTENTION, module="attention"))
    mixer = replace(mixer, rope=c.rope(mixer.head_dim, partial=True))
    layer = LayerSpec(mixer, _mlp(c, BLOOM_MLP), parallel=c.flag("use_parallel_residual"))
    names = ModelNames("gpt_neox.embed_in", "gpt_neox.layers", "gpt_neox.final_layer_norm", ("embed_out", "lm_head"))
    return replace(model(c, lambda c: layer, _norm(c, "layer_norm_eps")), names=names)


def phi(c: Config) -> ModelSpec:
    names = AttentionNames(output="dense", norms=("q_layernorm", "k_layernorm"))
    mixer = attention(c, bias=True, partial_rope=True)
    mixer = replace(mixer, qk_norm="shared" if c.flag("qk_layernorm") else None, names=names)
    layer = LayerSpec(mixer, _mlp(c, MlpNames(up="fc1", down="fc2")), ONE_NORM, parallel=True)
    spec = model(c, lambda c: layer, _norm(c, "layer_norm_eps"))
    return replace(spec, names=ModelNames(norm="model.final_layernorm"), head=LanguageModelSpec(bias=True))


def falcon(c: Config) -> ModelSpec:
    new, bias = c.flag("new_decoder_architecture"), c.flag("bias")
    mixer = heads(c, 1 if c.flag("multi_query") and not new else c.integer("num_kv_heads"), bias=bias)
    if c.flag("alibi"):
        mixer = replace(mixer, slopes=alibi_slopes(mixer.num_heads, scale=1 / math.sqrt(mixer.head_dim)))
    else:
        mixer = replace(mixer, rope=c.rope(mixer.head_dim))
    names = ONE_NORM if c.flag("parallel_attn") else LayerNames()
    if new and c.integer("num_ln_in_parallel_attn", 2) == 2:
        names = LayerNames("ln_attn", "ln_mlp")
    dense = MlpSpec(c.integer("ffn_hidden_size"), c.activation("activation", gated=False), bias, BLOOM_MLP)
    layer = LayerSpec(replace(mixer, names=BLOOM_ATTENTION), dense, names, parallel=new or c.flag("parallel_attn"))
    return replace(model(c, lambda c: layer, _norm(c)), names=BLOOM)


def bloom(c: Config) -> ModelSpec:
    c.require("apply_residual_connection_post_layernorm", False)
    mixer = replace(heads(c, bias=True), slopes=alibi_slopes(c.integer("num_attention_heads")), names=BLOOM_ATTENTION)
    layer = LayerSpec(mixer, MlpSpec(4 * c.integer("hidden_size"), Activation.GELU_TANH, True, BLOOM_MLP))
    spec = model(c, lambda c: layer, _norm(c), c.integer("max_position_embeddings", 2048))  # its length in training
    return replace(spec, names=BLOOM, input=TokensSpec(norm="transformer.word_embeddings_layernorm"))


def mpt(c: Config) -> ModelSpec:
    c.require("no_bias", True)
    c.require("logit_scale", None)
    c.require("attn_config.alibi", True)
    c.require("attn_config.attn_type", "multihead_attention")
    c.require("attn_config.qk_ln", False)
    c.require("attn_config.prefix_lm", False)
    own = c.child("attn_config")
    mixer = replace(
        heads(c),
        slopes=alibi_slopes(c.integer("n_heads"), own.integer("alibi_bias_max")),
        scale=optional(own, "softmax_scale"),
        clip=optional(own, "clip_qkv"),
        names=AttentionNames("attn", "out_proj", "Wqkv"),
    )
    dense = MlpSpec(c.integer("expansion_ratio") * c.integer("hidden_size"), Activation.GELU, names=MlpNames("ffn"))
    layer, norm = LayerSpec(mixer, dense, LayerNames("norm_1", "norm_2")), replace(_norm(c), bias=False)
    spec = model(c, lambda c: layer, norm, c.integer("max_position_embeddings", c.integer("max_seq_len")))
    return replace(spec, names=ModelNames("transformer.wte", "transformer.blocks", "transformer.norm_f"))


def _learned(
    c: Config, layer: Callable[[Config], LayerSpec], names: ModelNames, norm: NormSpec, positions: LearnedPositionsSpec
) -> ModelSpec:
    spec = model(c, layer, norm, c.integer("max_position_embeddings"))
    return replace(spec, names=names, input=positions, positions="learned")


def _norm(c: Config, key: str = "layer_norm_epsilon") -> NormSpec:
    return NormSpec(c.number(key), NormKind.LAYER, bias=True)


def _mlp(c: Config, names: MlpNames, bias: bool = True) -> MlpSpec:
    return MlpSpec(c.integer("intermediate_size"), c.activation(gated=False), bias, names)


def _gpt_mlp(c: Config, names: MlpNames) -> MlpSpec:
    width = c.integer("n_inner", 4 * c.integer("hidden_size"))
    return MlpSpec(width, c.activation("activation_function", gated=False), True, names)
