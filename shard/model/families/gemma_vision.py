"""Gemma's towers: SigLIP in Gemma 3, its own in Gemma 4, and little more than a projection in the unified model."""

import math
from dataclasses import replace

from lockstep.kernels.layouts import NormKind
from lockstep.shard.model.blocks.attention import AttentionNames
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerSpec
from lockstep.shard.model.families.common import heads
from lockstep.shard.model.families.gemma import NAMES
from lockstep.shard.model.families.reading import Vision
from lockstep.shard.model.families.siglip import siglip
from lockstep.shard.model.inputs.per_layer import PerLayerSpec
from lockstep.shard.model.rope import Rope
from lockstep.shard.model.vision.attention import COLUMN, LINE, GridAttentionSpec, GridRope
from lockstep.shard.model.vision.axis_positions import AxisPositionsSpec
from lockstep.shard.model.vision.clipped import ClippedLayerSpec
from lockstep.shard.model.vision.pooled import PooledSpec
from lockstep.shard.model.vision.tower import TowerSpec

_TOWER, _EMBEDDER = "model.vision_tower", "model.vision_embedder"
_PROJECTION = "model.embed_vision.embedding_projection"
_ATTENTION = AttentionNames(output="o_proj.linear", projections=("q_proj.linear", "k_proj.linear", "v_proj.linear"))
_MLP = MlpNames(up="up_proj.linear", down="down_proj.linear", gate="gate_proj.linear")


def gemma3(v: Vision) -> TowerSpec:
    merge = math.isqrt(v.processor.max_patches // v.processor.max_rows)
    if v.processor.max_rows * merge**2 != v.processor.max_patches:
        raise v.whole.invalid("mm_tokens_per_image", f"the image's {v.processor.max_patches} patches over a square")
    projector = PooledSpec(
        patch_norm="vision_tower.vision_model.post_layernorm",
        eps=v.config.number("layer_norm_eps"),
        gains="multi_modal_projector.mm_soft_emb_norm",
        linear="multi_modal_projector.mm_input_projection_weight",
        transposed=True,
    )
    return siglip(v, "vision_tower.vision_model", merge, projector)


def gemma4(v: Vision) -> TowerSpec:
    c, merge = v.config, v.config.integer("pooling_kernel_size")
    width, eps = c.integer("hidden_size"), c.number("rms_norm_eps")
    stem = AxisPositionsSpec(
        module=f"{_TOWER}.patch_embedder.input_proj",
        bias=False,
        channels_last=True,
        table=f"{_TOWER}.patch_embedder.position_embedding_table",
        length=c.integer("position_embedding_size", minimum=v.processor.max_rows * merge),
    )
    projector = PooledSpec(
        scale=math.sqrt(width),
        standardizer=_TOWER if c.flag("standardize") else None,
        eps=eps,
        linear=_PROJECTION,
        output_scale=1 / v.text.input.scale if isinstance(v.text.input, PerLayerSpec) else 1.0,
    )
    return TowerSpec(
        processor=v.processor,
        formats=c.formats,
        hidden_size=width,
        output_size=v.output_size,
        norm=NormSpec(eps),
        merge=merge,
        stem=stem,
        stack=f"{_TOWER}.encoder.layers",
        layers=(_gemma4_layer(v),) * c.integer("num_hidden_layers"),
        projector=projector,
    )


def _gemma4_layer(v: Vision) -> LayerSpec:
    """The first half of a head turns with the patch's column, and the second with its line."""
    c, dim = v.config, v.config.integer("head_dim")
    if dim % 4:
        raise c.invalid("head_dim", "a multiple of 4")
    pairs = tuple((axis, index) for axis in (COLUMN, LINE) for index in range(dim // 4))
    rope = GridRope(Rope("default", c.child("rope_parameters").number("rope_theta")), dim // 2, pairs, parts=2)
    attention = heads(c, c.integer("num_key_value_heads"), dim)
    attention = replace(attention, scale=1.0, qk_norm="shared", value_norm=True, names=_ATTENTION)
    mlp = MlpSpec(c.integer("intermediate_size"), c.activation("hidden_activation"), names=_MLP)
    kind = ClippedLayerSpec if c.flag("use_clipped_linears") else LayerSpec
    return kind(GridAttentionSpec(attention, rope=rope), mlp, NAMES, norms="both")


def gemma4_unified(v: Vision) -> TowerSpec:
    c = v.config
    stem = AxisPositionsSpec(
        pixel_norm=f"{_EMBEDDER}.patch_ln1",
        module=f"{_EMBEDDER}.patch_dense",
        channels_last=True,
        norm=f"{_EMBEDDER}.patch_ln2",
        table=f"{_EMBEDDER}.pos_embedding",
        length=c.integer("mm_posemb_size", minimum=v.processor.max_rows),
        axis_first=False,
    )
    return TowerSpec(
        processor=v.processor,
        formats=c.formats,
        hidden_size=c.integer("mm_embed_dim"),
        output_size=v.output_size,
        norm=NormSpec(1e-5, NormKind.LAYER, bias=True),  # torch's default, and in no config
        merge=1,
        stem=stem,
        projector=PooledSpec(patch_norm=f"{_EMBEDDER}.pos_norm", eps=c.number("rms_norm_eps"), linear=_PROJECTION),
    )
