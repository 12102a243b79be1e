"""Qwen's towers. Each takes a whole image of any size, with rope on its lines and columns."""

import math
from collections.abc import Collection
from dataclasses import replace

from lockstep.kernels.layouts import MAX_HEAD_DIM, Activation, NormKind
from lockstep.shard.model.blocks.attention import AttentionNames, AttentionSpec
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerNames, LayerSpec
from lockstep.shard.model.families.reading import Config, Vision
from lockstep.shard.model.rope import Rope
from lockstep.shard.model.vision.attention import COLUMN, LINE, GridAttentionSpec, GridRope
from lockstep.shard.model.vision.interpolated import InterpolatedPositionsSpec
from lockstep.shard.model.vision.merger import LinearSpec, MergerSpec
from lockstep.shard.model.vision.stem import ConvolutionSpec
from lockstep.shard.model.vision.tower import TowerSpec

_LAYER_NORM, _RMS_NORM = NormSpec(1e-6, NormKind.LAYER, bias=True), NormSpec(1e-6)
_PATCHES = "model.visual.patch_embed.proj"
_OLDER_MERGER, _MERGER = ("ln_q", "mlp.0", "mlp.2"), ("norm", "linear_fc1", "linear_fc2")


def qwen2_vl(v: Vision) -> TowerSpec:
    c = v.config
    width = int(c.integer("embed_dim") * c.number("mlp_ratio"))
    mlp = MlpSpec(width, c.activation(gated=False), True, MlpNames(up="fc1", down="fc2"))
    return _tower(v, mlp, _OLDER_MERGER, hidden_key="embed_dim", output_key="hidden_size")


def qwen2_5_vl(v: Vision) -> TowerSpec:
    """Most of its layers attend within windows."""
    c = v.config
    windowed = set(range(c.integer("depth"))) - set(c.items("fullatt_block_indexes", int))
    tower = _tower(v, MlpSpec(c.integer("intermediate_size"), c.activation(), bias=True), _OLDER_MERGER, windowed)
    cell = tower.merge * v.processor.patch
    return replace(tower, norm=_RMS_NORM, window=c.integer("window_size", minimum=cell) // cell)


def qwen3_5(v: Vision) -> TowerSpec:
    c, names = v.config, MlpNames(up="linear_fc1", down="linear_fc2")
    side, frames = math.isqrt(c.integer("num_position_embeddings")), c.integer("temporal_patch_size")
    if side**2 != c.integer("num_position_embeddings"):
        raise c.invalid("num_position_embeddings", "a square number")
    stem = InterpolatedPositionsSpec(module=_PATCHES, frames=frames, table="model.visual.pos_embed", side=side)
    mlp = MlpSpec(c.integer("intermediate_size"), c.activation(gated=False), True, names)
    return replace(_tower(v, mlp, _MERGER), stem=stem)


def qwen3_vl(v: Vision) -> TowerSpec:
    """It adds taps, each a merger of its own after some layer, to the output of the decoder's first layers."""
    tower, tapped = qwen3_5(v), v.config.items("deepstack_visual_indexes", int)
    if tapped != [layer for layer in range(len(tower.layers)) if layer in tapped] or len(tapped) >= len(v.text.layers):
        expected = f"a rising list of fewer than {len(v.text.layers)} of the tower's {len(tower.layers)} layers"
        raise v.config.invalid("deepstack_visual_indexes", expected)
    width = tower.hidden_size * tower.merge**2
    mergers = (_merger(f"deepstack_merger_list.{index}", _MERGER, width) for index in range(len(tapped)))
    return replace(tower, taps=tuple(zip(tapped, (replace(each, norms_merged=True) for each in mergers), strict=True)))


def _tower(
    v: Vision,
    mlp: MlpSpec,
    merger_names: tuple[str, str, str],
    windowed: Collection[int] = (),
    hidden_key: str = "hidden_size",
    output_key: str = "out_hidden_size",
) -> TowerSpec:
    c = v.config
    c.require("in_channels", 3)
    if c.integer(output_key) != v.text.hidden_size:
        raise c.invalid(output_key, f"the language model's hidden size, {v.text.hidden_size}")
    hidden_size, merge = c.integer(hidden_key), c.integer("spatial_merge_size")
    attention = _attention(c, hidden_size)
    mixers = (each.mixer for each in v.text.layers)
    return TowerSpec(
        processor=v.processor,
        formats=c.formats,
        hidden_size=hidden_size,
        output_size=v.text.hidden_size,
        norm=_LAYER_NORM,
        merge=merge,
        stem=ConvolutionSpec(module=_PATCHES, bias=False, frames=c.integer("temporal_patch_size")),
        stack="model.visual.blocks",
        layers=tuple(
            LayerSpec(replace(attention, windowed=index in windowed), mlp, LayerNames("norm1", "norm2"))
            for index in range(c.integer("depth"))
        ),
        projector=_merger("merger", merger_names, hidden_size * merge**2),
        rope_axes=next(each.rope.axes for each in mixers if isinstance(each, AttentionSpec) and each.rope),
    )


def _attention(c: Config, hidden_size: int) -> GridAttentionSpec:
    """The first half of a head's pairs turn by the line and the second by the column, each as a head half as wide."""
    c.require("rope_parameters.rope_type", "axial")
    num_heads = c.integer("num_heads")
    dim = hidden_size // num_heads
    if hidden_size % (4 * num_heads) or dim > MAX_HEAD_DIM:
        raise c.invalid("num_heads", f"such that a head's size is a multiple of 4, and at most {MAX_HEAD_DIM}")
    names = AttentionNames(module="attn", output="proj", fused="qkv")
    pairs = tuple((axis, index) for axis in (LINE, COLUMN) for index in range(dim // 4))
    return GridAttentionSpec(
        AttentionSpec(num_heads, num_heads, dim, qkv_bias=True, output_bias=True, names=names),
        rope=GridRope(Rope("default", c.child("rope_parameters").number("rope_theta")), dim // 2, pairs),
    )


def _merger(module: str, names: tuple[str, str, str], width: int) -> MergerSpec:
    norm, up, down = (f"model.visual.{module}.{name}" for name in names)
    return MergerSpec(norm, (LinearSpec(up, width, True, Activation.GELU), LinearSpec(down, bias=True)))
