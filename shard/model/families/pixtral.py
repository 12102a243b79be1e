"""Pixtral, the tower of Mistral 3."""

from dataclasses import replace

from lockstep.shard.model.blocks.attention import AttentionNames
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerNames, LayerSpec
from lockstep.shard.model.families.common import heads
from lockstep.shard.model.families.reading import Config, Vision
from lockstep.shard.model.rope import Rope
from lockstep.shard.model.vision.attention import COLUMN, LINE, GridAttentionSpec, GridRope
from lockstep.shard.model.vision.merger import LinearSpec
from lockstep.shard.model.vision.stem import ConvolutionSpec
from lockstep.shard.model.vision.tower import TowerSpec
from lockstep.shard.model.vision.unfolded import UnfoldedSpec


def mistral3(v: Vision) -> TowerSpec:
    c, whole = v.config, Config(v.whole.values, v.config.formats, None)
    whole.require("vision_config.model_type", "pixtral")
    whole.require("vision_feature_layer", -1, c.integer("num_hidden_layers"))
    bias, activation = whole.flag("multimodal_projector_bias"), whole.activation("projector_hidden_act", gated=False)
    linears = (
        LinearSpec("multi_modal_projector.patch_merger.merging_layer", c.integer("hidden_size")),
        LinearSpec("multi_modal_projector.linear_1", v.output_size, bias, activation),
        LinearSpec("multi_modal_projector.linear_2", bias=bias),
    )
    return TowerSpec(
        processor=v.processor,
        formats=c.formats,
        hidden_size=c.integer("hidden_size"),
        output_size=v.output_size,
        norm=NormSpec(1e-5),  # in no config
        merge=whole.integer("spatial_merge_size"),
        stem=ConvolutionSpec(module="vision_tower.patch_conv", bias=False, norm="vision_tower.ln_pre"),
        stack="vision_tower.transformer.layers",
        layers=(_layer(c),) * c.integer("num_hidden_layers"),
        projector=UnfoldedSpec("multi_modal_projector.norm", linears, norm_spec=v.text.norm),
    )


def _layer(c: Config) -> LayerSpec:
    """The even frequencies turn with a patch's line, and the odd ones with its column."""
    attention = replace(heads(c), names=AttentionNames("attention"))
    dim = attention.head_dim
    pairs = tuple((axis, index) for first, axis in enumerate((LINE, COLUMN)) for index in range(first, dim // 2, 2))
    rope = GridRope(Rope("default", c.child("rope_parameters").number("rope_theta")), dim, pairs)
    mlp = MlpSpec(c.integer("intermediate_size"), c.activation(), names=MlpNames("feed_forward"))
    return LayerSpec(GridAttentionSpec(attention, rope=rope), mlp, LayerNames("attention_norm", "ffn_norm"))
