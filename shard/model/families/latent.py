"""DeepSeek, and the other families that have its latent attention."""

import math
from dataclasses import replace

from lockstep.kernels.latent import MAX_LATENT_DIM, MAX_ROPE_DIM
from lockstep.shard.model.blocks.latent import LatentSpec
from lockstep.shard.model.blocks.normed import PostNormedSpec
from lockstep.shard.model.decoder import LayerSpec
from lockstep.shard.model.families.common import mlp, model
from lockstep.shard.model.families.experts import deepseek_mlp
from lockstep.shard.model.families.llama import query_growth
from lockstep.shard.model.families.reading import Config
from lockstep.shard.model.heads.language_model import LanguageModelSpec
from lockstep.shard.model.heads.mtp import with_trailing_head
from lockstep.shard.model.inputs.tokens import TokensSpec
from lockstep.shard.model.rope import score_factor
from lockstep.shard.model.spec import ModelSpec


def deepseek_v2(c: Config) -> ModelSpec:
    mixer = _latent(c, interleaved=True)
    c.require("moe_layer_freq", 1)
    return model(c, lambda c: LayerSpec(mixer, deepseek_mlp(c, "v2")))


def deepseek_v3(c: Config) -> ModelSpec:
    mixer = _latent(c, c.flag("rope_interleave"))
    c.require("moe_layer_freq", 1)
    return with_trailing_head(c, model(c, lambda c: LayerSpec(mixer, deepseek_mlp(c))))


def glm4_moe_lite(c: Config) -> ModelSpec:
    mixer = _latent(c, c.flag("rope_interleave"))
    return with_trailing_head(c, model(c, lambda c: LayerSpec(mixer, deepseek_mlp(c, sparse=_is_sparse(c)))))


def axk1(c: Config) -> ModelSpec:
    def layer(c: Config) -> LayerSpec:
        feed_forward = deepseek_mlp(c, sparse=_is_sparse(c))
        return LayerSpec(mixer, PostNormedSpec(feed_forward, "post_mlp_layernorm") if _is_sparse(c) else feed_forward)

    mixer = _latent(c, c.flag("rope_interleave"))
    return model(c, layer)


def mistral4(c: Config) -> ModelSpec:
    mixer = replace(_latent(c, c.flag("rope_interleave"), partial_rope=True), query_growth=query_growth(c))
    return model(c, lambda c: LayerSpec(mixer, deepseek_mlp(c, "softmax")))


def youtu(c: Config) -> ModelSpec:
    layer = LayerSpec(_latent(c, c.flag("rope_interleave")), mlp(c))
    return model(c, lambda c: layer)


def minicpm3(c: Config) -> ModelSpec:
    scale = c.number("scale_depth") / math.sqrt(c.integer("num_hidden_layers"))
    layer = LayerSpec(_latent(c, interleaved=False), mlp(c, c.flag("mlp_bias")), scale=scale)
    head = LanguageModelSpec(scale=c.integer("dim_model_base") / c.integer("hidden_size"))
    return replace(model(c, lambda c: layer), input=TokensSpec(scale=c.number("scale_emb")), head=head)


def _latent(c: Config, interleaved: bool, partial_rope: bool = False) -> LatentSpec:
    """With `partial_rope`, the config's rope is given as a share of the whole head."""
    plain = c.integer("qk_nope_head_dim", maximum=MAX_LATENT_DIM)
    rotary, latent = c.integer("qk_rope_head_dim"), c.integer("kv_lora_rank")
    if latent % 16 or latent > MAX_LATENT_DIM:
        raise c.invalid("kv_lora_rank", f"a multiple of 16, and at most {MAX_LATENT_DIM}")
    if rotary % 2 or rotary > MAX_ROPE_DIM:
        raise c.invalid("qk_rope_head_dim", f"even and at most {MAX_ROPE_DIM}")
    parameters, turned = c.child("rope_scaling"), partial_rope and c.child("rope_scaling").has("partial_rotary_factor")
    rope = c.rope(plain + rotary, partial=True) if turned else c.rope(rotary)
    if turned and rope.dim != rotary:
        raise parameters.invalid("partial_rotary_factor", f"{rotary / (plain + rotary):g}, as qk_rope_head_dim says")
    return LatentSpec(
        num_heads=c.integer("num_attention_heads"),
        query_rank=c.integer("q_lora_rank") if c.has("q_lora_rank") else None,
        latent_dim=latent,
        plain_dim=plain,
        rotary_dim=rotary,
        value_dim=c.integer("v_head_dim"),
        rope=rope,
        interleaved=interleaved,
        scale=score_factor(parameters, rope) / math.sqrt(plain + rotary),
        bias=c.flag("attention_bias"),
    )


def _is_sparse(c: Config) -> bool:
    return bool(c.by_layer("mlp_layer_types", str) == "sparse")
