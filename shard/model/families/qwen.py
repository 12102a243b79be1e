"""Qwen, from 2 to 3.5."""

from collections.abc import Callable
from dataclasses import replace

from lockstep.kernels.layouts import MAX_KEY_DIM, MAX_TAPS
from lockstep.kernels.routing import Routing
from lockstep.shard.model.blocks.attention import AttentionSpec
from lockstep.shard.model.blocks.delta import DeltaSpec
from lockstep.shard.model.blocks.experts import ExpertNames, ExpertsSpec, SharedExpertSpec
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.blocks.residual import FeedForwardSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerSpec
from lockstep.shard.model.families.common import attention, experts, mlp, model
from lockstep.shard.model.families.reading import Config
from lockstep.shard.model.rope import read_axes
from lockstep.shard.model.spec import ModelSpec

# How many pairs of a head turn by time, by height and by width, where a config does not say.
_QWEN2_VL_SECTIONS, _QWEN3_VL_SECTIONS, QWEN3_5_SECTIONS = (16, 24, 24), (24, 20, 20), (11, 11, 10)


def qwen2(c: Config, feed_forward: Callable[[Config], FeedForwardSpec] = mlp, qkv_bias: bool = True) -> ModelSpec:
    def layer(c: Config) -> LayerSpec:
        return LayerSpec(replace(attention(c, window=c.window_by_type()), qkv_bias=qkv_bias), feed_forward(c))

    return model(c, layer)


def qwen2_moe(c: Config) -> ModelSpec:
    return qwen2(c, _shared_or_dense, c.flag("qkv_bias"))


def qwen2_vl(c: Config) -> ModelSpec:
    return on_axes(c, qwen2(c), _QWEN2_VL_SECTIONS, interleaved=False)


def qwen3(c: Config) -> ModelSpec:
    return model(c, lambda c: LayerSpec(normed(c, c.window_by_type()), mlp(c)))


def qwen3_moe(c: Config) -> ModelSpec:
    def layer(c: Config) -> LayerSpec:
        return LayerSpec(normed(c, c.window()), _routed(c, c.flag("norm_topk_prob")) if _is_sparse(c) else mlp(c))

    return model(c, layer)


def qwen3_vl(c: Config, feed_forward: Callable[[Config], FeedForwardSpec] = mlp) -> ModelSpec:
    return on_axes(c, model(c, lambda c: LayerSpec(normed(c, window=None), feed_forward(c))), _QWEN3_VL_SECTIONS)


def qwen3_vl_moe(c: Config) -> ModelSpec:
    def routed(c: Config) -> ExpertsSpec:
        spec = _routed(c, normalize=True)
        return replace(spec, names=replace(spec.names, either_way=True))

    return qwen3_vl(c, lambda c: routed(c) if _is_sparse(c) else mlp(c))


def qwen3_5(c: Config, feed_forward: Callable[[Config], FeedForwardSpec] = mlp, by_key_head: bool = False) -> ModelSpec:
    def layer(c: Config) -> LayerSpec:
        if c.is_recurrent("linear_attention"):
            return LayerSpec(delta_net(c, by_key_head), feed_forward(c))
        return LayerSpec(replace(normed(c, c.window_by_type(), partial_rope=True), gated=True), feed_forward(c))

    c.require("hidden_act", "silu")
    spec = on_axes(c, model(c, layer, NormSpec(c.number("rms_norm_eps"), zero_centred=True)), QWEN3_5_SECTIONS)
    last = next(each for each in reversed(spec.layers) if isinstance(each.mixer, AttentionSpec))
    return replace(spec, mtp_layer=last if c.integer("mtp_num_hidden_layers", 1, minimum=0) else None)


def qwen3_5_moe(c: Config) -> ModelSpec:
    return qwen3_5(c, lambda c: with_shared_expert(c, normalize=True))


def qwen3_next(c: Config) -> ModelSpec:
    return qwen3_5(c, _shared_or_dense, by_key_head=True)


def on_axes(c: Config, spec: ModelSpec, sections: tuple[int, int, int], interleaved: bool = True) -> ModelSpec:
    """A text token has the same position on all three axes of its rope, which is then the usual one."""

    def layer(each: LayerSpec) -> LayerSpec:
        if not (isinstance(mixer := each.mixer, AttentionSpec) and mixer.rope):
            return each
        axes = read_axes(c.child("rope_scaling"), mixer.rotary_dim, sections, interleaved)
        return replace(each, mixer=replace(mixer, rope=replace(mixer.rope, axes=axes)))

    return replace(spec, layers=tuple(map(layer, spec.layers)))


def normed(c: Config, window: int | None, partial_rope: bool = False) -> AttentionSpec:
    return replace(attention(c, c.flag("attention_bias"), window, partial_rope), qk_norm="shared")


def delta_net(c: Config, stored_by_key_head: bool = False) -> DeltaSpec:
    key_heads, value_heads = c.integer("linear_num_key_heads"), c.integer("linear_num_value_heads")
    if value_heads % key_heads:
        raise c.invalid("linear_num_key_heads", f"a divisor of the {value_heads} value heads")
    return DeltaSpec(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=c.integer("linear_key_head_dim", maximum=MAX_KEY_DIM),
        value_dim=c.integer("linear_value_head_dim"),
        taps=c.integer("linear_conv_kernel_dim", minimum=2, maximum=MAX_TAPS),
        stored_by_key_head=stored_by_key_head,
    )


def _is_sparse(c: Config) -> bool:
    if not c.integer("num_experts", minimum=0) or c.layer in c.items("mlp_only_layers", int):
        return False
    return (c.layer + 1) % c.integer("decoder_sparse_step", 1) == 0


def _routed(c: Config, normalize: bool) -> ExpertsSpec:
    names = ExpertNames(apart=MlpNames("mlp.experts.{expert}"))
    return replace(experts(c, "num_experts", "moe_intermediate_size"), routing=Routing(normalize), names=names)


def with_shared_expert(c: Config, normalize: bool) -> SharedExpertSpec:
    shared = MlpSpec(c.integer("shared_expert_intermediate_size"), c.activation(), names=MlpNames("mlp.shared_expert"))
    return SharedExpertSpec(_routed(c, normalize), shared, gated=True)


def _shared_or_dense(c: Config) -> FeedForwardSpec:
    return with_shared_expert(c, c.flag("norm_topk_prob")) if _is_sparse(c) else mlp(c)
