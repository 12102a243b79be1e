"""LFM2 and LFM3, in which many layers have a short convolution in place of attention."""

from collections.abc import Callable
from dataclasses import replace

from lockstep.kernels.layouts import MAX_TAPS, Activation
from lockstep.kernels.routing import Routing
from lockstep.shard.model.blocks.attention import AttentionNames
from lockstep.shard.model.blocks.convolution import ConvolutionSpec
from lockstep.shard.model.blocks.experts import ExpertNames, ExpertsSpec
from lockstep.shard.model.blocks.head_gates import HeadGatesSpec
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.blocks.residual import FeedForwardSpec, MixerSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerNames, LayerSpec
from lockstep.shard.model.families.common import attention, experts, model
from lockstep.shard.model.families.reading import FULL, Config
from lockstep.shard.model.spec import ModelNames, ModelSpec

CONVOLUTION = "conv"
LAYER_NAMES = LayerNames("operator_norm", "ffn_norm", "post_operator_norm", "post_ffn_norm")
MLP_NAMES = MlpNames("feed_forward", gate="w1", up="w3", down="w2")
ATTENTION_NAMES = AttentionNames(output="out_proj", norms=("q_layernorm", "k_layernorm"))


def lfm2(c: Config) -> ModelSpec:
    return _hybrid(c, _older_attention, lambda c: MlpSpec(_mlp_width(c), names=MLP_NAMES))


def lfm2_moe(c: Config) -> ModelSpec:
    def feed_forward(c: Config) -> FeedForwardSpec:
        return _mlp(c) if c.layer < c.integer("num_dense_layers", minimum=0) else _experts(c)

    return _hybrid(c, _older_attention, feed_forward)


def lfm3(c: Config) -> ModelSpec:
    def mixer(c: Config) -> MixerSpec:
        spec = replace(attention(c, c.flag("attention_bias"), c.window_by_type()), qk_norm="shared")
        return HeadGatesSpec(spec) if c.flag("use_attention_gate") else spec

    return _hybrid(c, mixer, _mlp, post_norms=c.flag("use_sandwich_norm"))


def _hybrid(
    c: Config,
    attending: Callable[[Config], MixerSpec],
    feed_forward: Callable[[Config], FeedForwardSpec],
    post_norms: bool = False,
) -> ModelSpec:
    def layer(c: Config) -> LayerSpec:
        mixer = _convolution(c) if c.is_recurrent(CONVOLUTION) else attending(c)
        return LayerSpec(mixer, feed_forward(c), LAYER_NAMES, "both" if post_norms else "pre")

    return replace(model(c, layer, NormSpec(c.number("norm_eps"))), names=ModelNames(norm="model.embedding_norm"))


def _older_attention(c: Config) -> MixerSpec:
    if c.layer_type != FULL:
        raise c.invalid("layer_types", f"{FULL} or {CONVOLUTION} for each layer")
    return replace(attention(c), qk_norm="shared", names=ATTENTION_NAMES)


def _convolution(c: Config) -> ConvolutionSpec:
    c.require("conv_bias", False)
    return ConvolutionSpec(c.integer("conv_L_cache", minimum=2, maximum=MAX_TAPS))


def _mlp(c: Config) -> MlpSpec:
    return MlpSpec(c.integer("intermediate_size"), names=MLP_NAMES)


def _experts(c: Config) -> ExpertsSpec:
    names = ExpertNames(
        router="feed_forward.gate",
        gate_up="feed_forward.experts.gate_up_proj",
        down="feed_forward.experts.down_proj",
        apart=replace(MLP_NAMES, module="feed_forward.experts.{expert}"),
        ranking_bias="feed_forward.expert_bias",
    )
    routing = Routing(c.flag("norm_topk_prob"), sigmoid=True, eps=1e-6, scale=c.number("routed_scaling_factor"))
    spec = experts(c, "num_experts", "moe_intermediate_size", activation=Activation.SWIGLU)
    return replace(spec, routing=routing, ranking_bias=c.flag("use_expert_bias"), names=names)


def _mlp_width(c: Config) -> int:
    """The config may give that of an ungated MLP with as many weights."""
    width = c.integer("intermediate_size")
    if not c.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if not c.has("block_ffn_dim_multiplier"):
        return width
    width = int(c.number("block_ffn_dim_multiplier") * width)
    return width + -width % c.integer("block_multiple_of")
