"""SigLIP, which several families have for a tower, and Idefics3, which has little else of its own."""

from dataclasses import replace

from lockstep.kernels.layouts import NormKind
from lockstep.shard.model.blocks.attention import AttentionNames
from lockstep.shard.model.blocks.bidirectional import BidirectionalSpec
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerNames, LayerSpec
from lockstep.shard.model.families.common import heads
from lockstep.shard.model.families.reading import Vision
from lockstep.shard.model.vision.merger import LinearSpec, MergerSpec
from lockstep.shard.model.vision.stem import FixedPositionsSpec
from lockstep.shard.model.vision.tower import ProjectorSpec, TowerSpec


def siglip(v: Vision, module: str, merge: int, projector: ProjectorSpec) -> TowerSpec:
    """Its last norm, `post_layernorm`, is left to the projector."""
    c, side = v.config, v.config.integer("image_size") // v.config.integer("patch_size")
    if side**2 != v.processor.max_patches or side % merge:
        raise c.invalid("image_size", f"that of the processor's tiles, and a multiple of {merge} patches")
    layer = LayerSpec(
        BidirectionalSpec(replace(heads(c, bias=True), names=AttentionNames(output="out_proj"))),
        MlpSpec(c.integer("intermediate_size"), c.activation(gated=False), True, MlpNames(up="fc1", down="fc2")),
        LayerNames("layer_norm1", "layer_norm2"),
    )
    embeddings = f"{module}.embeddings"
    return TowerSpec(
        processor=v.processor,
        formats=c.formats,
        hidden_size=c.integer("hidden_size"),
        output_size=v.output_size,
        norm=NormSpec(c.number("layer_norm_eps"), NormKind.LAYER, bias=True),
        merge=merge,
        stem=FixedPositionsSpec(module=f"{embeddings}.patch_embedding", table=f"{embeddings}.position_embedding"),
        stack=f"{module}.encoder.layers",
        layers=(layer,) * c.integer("num_hidden_layers"),
        projector=projector,
    )


def idefics3(v: Vision) -> TowerSpec:
    projector = MergerSpec(
        "model.vision_model.post_layernorm", (LinearSpec("model.connector.modality_projection.proj"),)
    )
    return siglip(v, "model.vision_model", v.whole.integer("scale_factor"), projector)
