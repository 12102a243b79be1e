"""Hybrids in which most layers have Mamba-2 in place of attention. Granite 4 is in `granite.py`."""

import math
from dataclasses import dataclass, replace

from lockstep.kernels.layouts import MAX_KEY_DIM, MAX_TAPS
from lockstep.shard.model.blocks.attention import AttentionNames
from lockstep.shard.model.blocks.mamba import MambaSpec
from lockstep.shard.model.blocks.mlp import MlpNames
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerNames, LayerSpec
from lockstep.shard.model.families.common import attention, heads, mlp, model
from lockstep.shard.model.families.experts import nemotron_experts, nemotron_mlp
from lockstep.shard.model.families.reading import FULL, Config
from lockstep.shard.model.half_layer import HalfLayerSpec
from lockstep.shard.model.spec import ModelNames, ModelSpec

LINEAR = "linear_attention"


@dataclass(frozen=True)
class MambaKeys:
    num_heads: str = "mamba_n_heads"
    num_groups: str = "mamba_n_groups"
    head_dim: str = "mamba_d_head"
    state_dim: str = "mamba_d_state"
    taps: str = "mamba_d_conv"
    convolution_bias: str = "mamba_conv_bias"
    projection_bias: str = "mamba_proj_bias"
    activation: str = "hidden_act"


NEMOTRON_KEYS = MambaKeys(
    num_heads="mamba_num_heads",
    num_groups="n_groups",
    head_dim="mamba_head_dim",
    state_dim="ssm_state_size",
    taps="conv_kernel",
    convolution_bias="use_conv_bias",
    projection_bias="use_bias",
    activation="mamba_hidden_act",
)


def bamba(c: Config) -> ModelSpec:
    attending = c.items("attn_layer_indices", int)
    if not any(0 <= layer < c.integer("num_hidden_layers") for layer in attending):
        raise c.invalid("attn_layer_indices", "a list with at least one of the layers")
    full = attention(c, c.flag("attention_bias"), partial_rope=True)
    feed_forward = replace(mlp(c, c.flag("mlp_bias")), names=MlpNames("feed_forward"))

    def layer(c: Config) -> LayerSpec:
        mixer = full if c.layer in attending else mamba(c, MambaKeys())
        return LayerSpec(mixer, feed_forward, LayerNames(mlp_norm="pre_ff_layernorm"))

    return replace(model(c, layer), names=ModelNames(norm="model.final_layernorm"))


def nemotron_h(c: Config) -> ModelSpec:
    """Its list of layers decides their number. The layers that predict further tokens are not read."""
    kinds = c.items("layers_block_type", str)
    if FULL not in kinds or not set(kinds) <= {FULL, LINEAR, "mlp", "moe"}:
        raise c.invalid("layers_block_type", f"a list of {FULL}, {LINEAR}, mlp and moe, with at least one {FULL}")
    c.require("sliding_window", None)
    full = replace(heads(c, c.integer("num_key_value_heads"), c.integer("head_dim")), names=AttentionNames("mixer"))
    names = LayerNames("norm", "norm")

    def layer(c: Config) -> LayerSpec:
        if (kind := kinds[c.layer]) in (FULL, LINEAR):
            mixer = full if kind == FULL else replace(mamba(c, NEMOTRON_KEYS), module="mixer")
            return HalfLayerSpec(mixer, None, names)
        return HalfLayerSpec(None, nemotron_mlp(c) if kind == "mlp" else nemotron_experts(c), names)

    c.values = {**c.values, "num_hidden_layers": len(kinds)}
    spec = model(c, layer, NormSpec(c.number("layer_norm_epsilon")), c.integer("max_position_embeddings"))
    return replace(spec, names=ModelNames("backbone.embeddings", "backbone.layers", "backbone.norm_f"))


def mamba(c: Config, keys: MambaKeys) -> MambaSpec:
    c.require(keys.activation, "silu", "swish")
    num_heads, num_groups = c.integer(keys.num_heads), c.integer(keys.num_groups)
    if num_heads % num_groups:
        raise c.invalid(keys.num_groups, f"a divisor of the {num_heads} Mamba heads")
    return MambaSpec(
        num_heads=num_heads,
        num_groups=num_groups,
        head_dim=c.integer(keys.head_dim, maximum=MAX_KEY_DIM),
        state_dim=c.integer(keys.state_dim, maximum=MAX_KEY_DIM),
        taps=c.integer(keys.taps, minimum=2, maximum=MAX_TAPS),
        convolution_bias=c.flag(keys.convolution_bias),
        projection_bias=c.flag(keys.projection_bias),
        step_limits=_step_limits(c),
    )


def _step_limits(c: Config) -> tuple[float, float]:
    """transformers writes an infinity as an object."""
    limits = c.items("time_step_limit", object) or [0, math.inf]
    match [math.inf if each == {"__float__": "Infinity"} else each for each in limits]:
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high and low < math.inf:
            return float(low), float(high)
    raise c.invalid("time_step_limit", "two numbers, from the least step to the greatest")
