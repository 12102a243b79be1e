"""SigLIP, which several families have for a tower, and Idefics3, which has little else of its own."""

import math
from dataclasses import replace

from lockstep.kernels.layouts import NormKind
from lockstep.shard.model.blocks.attention import AttentionNames
from lockstep.shard.model.blocks.bidirectional import BidirectionalSpec
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerNames, LayerSpec
from lockstep.shard.model.families.common import heads
from lockstep.shard.model.families.reading import Vision
from lockstep.shard.model.vision.interpolated import AntialiasedPositionsSpec
from lockstep.shard.model.vision.merger import LinearSpec, MergerSpec
from lockstep.shard.model.vision.stem import FixedPositionsSpec
from lockstep.shard.model.vision.tower import ProjectorSpec, StemSpec, TowerSpec


def siglip(v: Vision, module: str, merge: int, projector: ProjectorSpec) -> TowerSpec:
    """Its last norm, `post_layernorm`, is left to the projector."""
    c, side = v.config, v.config.integer("image_size") // v.config.integer("patch_size")
    if side**2 != v.processor.max_patches or side % merge:
        raise c.invalid("image_size", f"that of the processor's tiles, and a multiple of {merge} patches")
    embeddings = f"{module}.embeddings"
    stem = FixedPositionsSpec(module=f"{embeddings}.patch_embedding", table=f"{embeddings}.position_embedding")
    return _tower(v, module, merge, stem, projector)


def siglip2(v: Vision, module: str, merge: int, projector: ProjectorSpec) -> TowerSpec:
    """The kind that takes any size. Its last norm is the projector's too."""
    c, embeddings, side = v.config, f"{module}.embeddings", math.isqrt(v.config.integer("num_patches"))
    c.require("num_channels", 3)
    if side**2 != c.integer("num_patches"):
        raise c.invalid("num_patches", "a square number")
    stem = AntialiasedPositionsSpec(
        module=f"{embeddings}.patch_embedding", channels_last=True, table=f"{embeddings}.position_embedding", side=side
    )
    return _tower(v, module, merge, stem, projector)


def _tower(v: Vision, module: str, merge: int, stem: StemSpec, projector: ProjectorSpec) -> TowerSpec:
    c = v.config
    layer = LayerSpec(
        BidirectionalSpec(replace(heads(c, bias=True), names=AttentionNames(output="out_proj"))),
        MlpSpec(c.integer("intermediate_size"), c.activation(gated=False), True, MlpNames(up="fc1", down="fc2")),
        LayerNames("layer_norm1", "layer_norm2"),
    )
    return TowerSpec(
        processor=v.processor,
        formats=c.formats,
        hidden_size=c.integer("hidden_size"),
        output_size=v.output_size,
        norm=NormSpec(c.number("layer_norm_eps"), NormKind.LAYER, bias=True),
        merge=merge,
        stem=stem,
        stack=f"{module}.encoder.layers",
        layers=(layer,) * c.integer("num_hidden_layers"),
        projector=projector,
    )


def idefics3(v: Vision) -> TowerSpec:
    projector = MergerSpec(
        "model.vision_model.post_layernorm", (LinearSpec("model.connector.modality_projection.proj"),)
    )
    return siglip(v, "model.vision_model", v.whole.integer("scale_factor"), projector)
