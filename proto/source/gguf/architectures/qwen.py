"""Qwen2 to Qwen3.5. The text of a model that reads images is that of its sibling which does not."""

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.proto.source.gguf.architectures.common import (
    FULL,
    MAX_ROWS,
    NORMS,
    OUTPUT,
    QK_NORMS,
    attention,
    experts,
    has_bias,
    less_one,
    log_of_negated,
    mlp,
    model,
    read_experts,
    read_heads,
    transposed,
)
from lockstep.proto.source.gguf.architectures.reading import Layer, Reader
from lockstep.proto.source.gguf.architectures.rope import read_rope
from lockstep.proto.source.interface import Json

_LINEAR = "linear_attention"
_HYBRID_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
_MTP_NORMS = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}

FeedForward = Callable[[Layer], Json]  # takes a layer's MLP, and returns what the config says of it


def qwen2(r: Reader) -> Json:
    return _attending(r, _dense, qkv_bias=True) | {"model_type": "qwen2"}


def qwen2moe(r: Reader) -> Json:
    bias = has_bias(r, "attn_q", "attn_qkv")
    config = _attending(r, _shared, bias) | {"norm_topk_prob": r.keys.flag("expert_weights_norm", False)}
    return config | {"model_type": "qwen2_moe", "qkv_bias": bias}


def qwen3(r: Reader) -> Json:
    return _normed(r, _dense) | {"model_type": "qwen3"}


def qwen3moe(r: Reader) -> Json:
    return _normed(r, _routed) | {"model_type": "qwen3_moe", "norm_topk_prob": r.keys.flag("expert_weights_norm", True)}


def qwen3next(r: Reader) -> Json:
    config = _hybrid(r, _shared, _by_key_head) | {"norm_topk_prob": r.keys.flag("expert_weights_norm", True)}
    return config | {"model_type": "qwen3_next"}


def qwen35(r: Reader) -> Json:
    return _hybrid(r, _dense, _tiled) | {"model_type": "qwen3_5_text"}


def qwen35moe(r: Reader) -> Json:
    r.require("expert_weights_norm", True)
    return _hybrid(r, _shared, _tiled) | {"model_type": "qwen3_5_moe_text"}


def _attending(r: Reader, feed_forward: FeedForward, qkv_bias: bool, output_bias: bool = False) -> Json:
    heads = read_heads(r)
    config = model(r) | heads.config | {"rope_parameters": read_rope(r, heads.dim)}
    for layer in r.layers():
        layer.modules(NORMS)
        attention(layer, heads, qkv_bias)
        layer.modules(OUTPUT, output_bias)
        config |= feed_forward(layer)
    return config


def _normed(r: Reader, feed_forward: FeedForward) -> Json:
    bias = has_bias(r, "attn_output")
    for layer in r.layers():
        layer.modules(QK_NORMS)
    return _attending(r, feed_forward, bias, bias) | {"attention_bias": bias}


def _dense(layer: Layer) -> Json:
    mlp(layer)
    return {"intermediate_size": layer.reader.size("feed_forward_length")}


def _routed(layer: Layer) -> Json:
    layer.reader.keys.asked |= {"feed_forward_length", "expert_feed_forward_length"}  # older files lack the second
    (count, per_token), width = read_experts(layer.reader), experts(layer, "mlp.gate", "mlp.experts.gate_up_proj")
    if not count:
        raise layer.reader.keys.invalid("expert_count", "at least 1")
    return {"num_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": width}


def _shared(layer: Layer) -> Json:
    keys, width = layer.reader.keys, layer.rows("ffn_up_shexp")
    keys.asked.add("expert_shared_feed_forward_length")
    mlp(layer, "mlp.shared_expert", suffix="_shexp")
    layer.modules({"ffn_gate_inp_shexp": "mlp.shared_expert_gate"}, shape=(1, keys.integer("embedding_length")))
    return _routed(layer) | {"shared_expert_intermediate_size": width}


@dataclass(frozen=True)
class _Delta:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @classmethod
    def read(cls, r: Reader) -> "_Delta":
        sizes = ("group_count", "time_step_rank", "state_size", "inner_size", "conv_kernel")
        key_heads, value_heads, key_dim, width, taps = (r.keys.integer(f"ssm.{key}") for key in sizes)
        if value_heads % key_heads or width % value_heads:
            raise r.keys.invalid("ssm.time_step_rank", "a multiple of group_count, and a divisor of inner_size")
        if 2 * key_heads * key_dim + width > MAX_ROWS:
            raise r.keys.invalid("ssm.inner_size", f"at most {MAX_ROWS:,} with the queries and keys")
        return cls(key_heads, value_heads, key_dim, width // value_heads, taps)

    @property
    def width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.width

    def tiled(self, run: int, after: int = 0) -> tuple[int, ...] | None:
        """The file has the first value head of each key head, then the second of each, and so on."""
        if self.key_heads in (1, self.value_heads):
            return None
        return transposed(
            after + self.value_heads * run, self.key_heads, self.value_heads // self.key_heads, run, after
        )


def _hybrid(r: Reader, feed_forward: FeedForward, recurrent: Callable[[Layer, _Delta], None]) -> Json:
    """The file counts the layers that predict further tokens among its own."""
    num_mtp = r.keys.integer("nextn_predict_layers", 0, minimum=0, maximum=r.num_layers - 1)
    r.num_layers -= num_mtp
    delta, types = _Delta.read(r), _layer_types(r)
    heads = read_heads(r, [index for index, kind in enumerate(types) if kind == FULL])
    config = model(r, less_one) | heads.config
    config["rope_parameters"] = {"partial_rotary_factor": 1.0} | read_rope(r, heads.dim)

    layers, has_mtp = list(zip(r.layers(), types, strict=True)), r.has(f"blk.{r.num_layers}.nextn.eh_proj.weight")
    if has_mtp:
        layers.append((r.layer(r.num_layers, "mtp.layers.0"), FULL))
        joint = r.layer(r.num_layers, "mtp")
        joint.modules({"nextn.eh_proj": "fc"})
        joint.modules({f"nextn.{name}": original for name, original in _MTP_NORMS.items()}, undo=less_one)
    for layer, kind in layers:
        layer.modules(_HYBRID_NORMS, undo=less_one)
        config |= feed_forward(layer)
        if kind == FULL:
            attention(layer, heads, gated=True)
            layer.modules(QK_NORMS, undo=less_one)
            layer.modules(OUTPUT)
        else:
            recurrent(layer, delta)
    r.drop(rf"blk\.({'|'.join(str(r.num_layers + i) for i in range(num_mtp))})\..*")  # they could only draft
    return config | {
        "layer_types": types,
        "mtp_num_hidden_layers": int(has_mtp),
        "linear_num_key_heads": delta.key_heads,
        "linear_num_value_heads": delta.value_heads,
        "linear_key_head_dim": delta.key_dim,
        "linear_value_head_dim": delta.value_dim,
        "linear_conv_kernel_dim": delta.taps,
    }


def _layer_types(r: Reader) -> list[str]:
    interval = r.keys.integer("full_attention_interval", 4)
    if r.keys.has("attention.recurrent_layers"):
        return [_LINEAR if each else FULL for each in r.by_layer("attention.recurrent_layers", int)]
    return [_LINEAR if (index + 1) % interval else FULL for index in range(r.num_layers)]


def _tiled(layer: Layer, delta: _Delta) -> None:
    layer.cut("attn_qkv_gate", {"attn_qkv": delta.channels, "attn_gate": delta.width})
    layer.cut("ssm_beta_alpha", dict.fromkeys(("ssm_beta", "ssm_alpha"), delta.value_heads))
    heads, values = delta.tiled(1), delta.tiled(delta.value_dim)
    channels = delta.tiled(delta.value_dim, after=delta.channels - delta.width)
    layer.modules({"attn_qkv": "linear_attn.in_proj_qkv"}, row_order=channels)
    layer.modules({"attn_gate": "linear_attn.in_proj_z"}, row_order=values)
    layer.modules({"ssm_beta": "linear_attn.in_proj_b", "ssm_alpha": "linear_attn.in_proj_a"}, row_order=heads)
    _recurrence(layer, delta, heads, values, channels)


def _by_key_head(layer: Layer, delta: _Delta) -> None:
    """The first files keep the checkpoint's one projection. Later ones have Qwen3.5's two, with the heads in order."""
    apart = {"attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z"}
    layer.modules({"ssm_in": "linear_attn.in_proj_qkvz"} if layer.has("ssm_in.weight") else apart)
    layer.modules({"ssm_ba": "linear_attn.in_proj_ba"})
    _recurrence(layer, delta, None, None, None)


def _recurrence(layer: Layer, delta: _Delta, *orders: tuple[int, ...] | None) -> None:
    heads, values, channels = orders
    layer.modules({"ssm_conv1d": "linear_attn.conv1d"}, shape=(delta.channels, 1, delta.taps), row_order=channels)
    layer.take("ssm_a", "linear_attn.A_log", row_order=heads, undo=log_of_negated)
    layer.take("ssm_dt.bias", "linear_attn.dt_bias", row_order=heads)
    layer.modules({"ssm_norm": "linear_attn.norm"})
    layer.modules({"ssm_out": "linear_attn.out_proj"}, column_order=values)
