"""The towers of LFM2-VL, which is SigLIP 2, and of LFM3-VL, which has LFM's own layers. Both take any size."""

from dataclasses import replace

from lockstep.kernels.layouts import NormKind
from lockstep.shard.model.blocks.mlp import MlpSpec
from lockstep.shard.model.blocks.residual import MixerSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerSpec
from lockstep.shard.model.families.common import heads
from lockstep.shard.model.families.lfm import ATTENTION_NAMES, CONVOLUTION, LAYER_NAMES, MLP_NAMES
from lockstep.shard.model.families.reading import Config, Vision
from lockstep.shard.model.families.siglip import siglip2
from lockstep.shard.model.rope import Rope
from lockstep.shard.model.vision.attention import COLUMN, LINE, GridAttentionSpec, GridRope
from lockstep.shard.model.vision.convolution import GridConvolutionSpec
from lockstep.shard.model.vision.merger import LinearSpec, MergerSpec, TwiceNormedMergerSpec
from lockstep.shard.model.vision.stem import ConvolutionSpec
from lockstep.shard.model.vision.tower import TowerSpec

_TOWER, _PROJECTOR = "model.vision_tower", "model.multi_modal_projector"
_MAX_KERNEL_SIDE = 15


def lfm2_vl(v: Vision) -> TowerSpec:
    v.config.require("model_type", "siglip2_vision_model")
    merger = MergerSpec(f"{_TOWER}.post_layernorm", _linears(v))
    if v.whole.flag("projector_use_layernorm"):
        merger = TwiceNormedMergerSpec(merger.norm, merger.linears, second=f"{_PROJECTOR}.layer_norm", second_eps=1e-5)
    return siglip2(v, _TOWER, v.whole.integer("downsample_factor"), merger)


def lfm3_vl(v: Vision) -> TowerSpec:
    c = v.config
    c.require("in_channels", 3)
    mlp = MlpSpec(c.integer("intermediate_size"), names=MLP_NAMES)
    patches, frames = (f"{_TOWER}.patchifier", f"{_TOWER}.patch_embed"), c.integer("temporal_patch_size")
    return TowerSpec(
        processor=v.processor,
        formats=c.formats,
        hidden_size=c.integer("hidden_size"),
        output_size=v.output_size,
        norm=NormSpec(c.number("norm_eps")),
        merge=c.integer("spatial_merge_size"),
        stem=ConvolutionSpec(module=patches, bias=False, frames=frames, norm=f"{_TOWER}.embedding_norm"),
        stack=f"{_TOWER}.layers",
        layers=tuple(LayerSpec(_mixer(c.at(i)), mlp, LAYER_NAMES) for i in range(c.integer("num_hidden_layers"))),
        projector=MergerSpec(f"{_PROJECTOR}.layer_norm", _linears(v), norm_spec=NormSpec(1e-6, NormKind.LAYER, True)),
    )


def _mixer(c: Config) -> MixerSpec:
    if c.layer_type == CONVOLUTION:
        if (side := c.integer("conv_kernel_size", maximum=_MAX_KERNEL_SIDE)) % 2 == 0:
            raise c.invalid("conv_kernel_size", "odd")
        return GridConvolutionSpec(side)
    c.require("rope_parameters.rope_type", "axial")
    attention = replace(heads(c, c.integer("num_key_value_heads")), qk_norm="shared", names=ATTENTION_NAMES)
    if c.integer("hidden_size") % (4 * attention.num_heads):
        raise c.invalid("num_attention_heads", "such that a head's size is a multiple of 4")
    pairs = tuple((axis, index) for axis in (LINE, COLUMN) for index in range(attention.head_dim // 4))
    rope = Rope("default", c.child("rope_parameters").number("rope_theta"))
    return GridAttentionSpec(attention, rope=GridRope(rope, attention.head_dim // 2, pairs))


def _linears(v: Vision) -> tuple[LinearSpec, ...]:
    whole, bias = Config(v.whole.values, v.config.formats, None), v.whole.flag("projector_bias")
    width, activation = whole.integer("projector_hidden_size"), whole.activation("projector_hidden_act", gated=False)
    return LinearSpec(f"{_PROJECTOR}.linear_1", width, bias, activation), LinearSpec(
        f"{_PROJECTOR}.linear_2", bias=bias
    )
