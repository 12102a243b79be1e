"""LFM2, in which most layers have a short convolution in place of attention."""

from dataclasses import replace

from lockstep.kernels.layouts import MAX_TAPS
from lockstep.shard.model.blocks.attention import AttentionNames
from lockstep.shard.model.blocks.convolution import ConvolutionSpec
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerNames, LayerSpec
from lockstep.shard.model.families.common import attention, model
from lockstep.shard.model.families.reading import Config
from lockstep.shard.model.spec import ModelNames, ModelSpec


def lfm2(c: Config) -> ModelSpec:
    names = AttentionNames(output="out_proj", norms=("q_layernorm", "k_layernorm"))
    full = replace(attention(c), qk_norm="shared", names=names)
    mlp = MlpSpec(_mlp_width(c), names=MlpNames("feed_forward", gate="w1", up="w3", down="w2"))

    def layer(c: Config) -> LayerSpec:
        return LayerSpec(
            _convolution(c) if c.is_recurrent("conv") else full, mlp, LayerNames("operator_norm", "ffn_norm")
        )

    return replace(model(c, layer, NormSpec(c.number("norm_eps"))), names=ModelNames(norm="model.embedding_norm"))


def _convolution(c: Config) -> ConvolutionSpec:
    c.require("conv_bias", False)
    return ConvolutionSpec(c.integer("conv_L_cache", minimum=2, maximum=MAX_TAPS))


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
