"""Llama, and the architectures that keep its layout."""

from lockstep.proto.source.gguf.architectures.common import (
    NORMS,
    OUTPUT,
    attention,
    experts,
    has_bias,
    mlp,
    model,
    read_experts,
    read_heads,
    read_windows,
)
from lockstep.proto.source.gguf.architectures.reading import Layer, Reader
from lockstep.proto.source.gguf.architectures.rope import ORIGINAL, original_positions, read_rope
from lockstep.proto.source.interface import Json


def llama(r: Reader) -> Json:
    """Mistral and Mixtral have this architecture too, and so have Qwen2's weights in Llama's order."""
    if read_experts(r)[0]:
        return _mixtral(r)
    if window := r.keys.integer("attention.sliding_window", 0, minimum=0):
        return _dense(r) | {"model_type": "mistral", "sliding_window": window}
    if has_bias(r, "attn_q", "attn_qkv") and not has_bias(r, "attn_output"):
        return _dense(r, qkv_bias=True) | {"model_type": "qwen2"}
    return _biased(r) | {"model_type": "llama"}


def mistral3(r: Reader) -> Json:
    config = _dense(r)
    config["sliding_window"] = r.keys.integer("attention.sliding_window", 0, minimum=0) or None
    if not (growth := r.number("attention.temperature_scale")):
        return config | {"model_type": "mistral"}
    config["rope_parameters"] |= {"llama_4_scaling_beta": growth, ORIGINAL: original_positions(r)}
    return config | {"model_type": "ministral3"}


def smollm3(r: Reader) -> Json:
    listed = r.keys.has("attention.rope_pattern")
    has_rope = r.by_layer("attention.rope_pattern", int) if listed else [(i + 1) % 4 for i in range(r.num_layers)]
    return _biased(r) | {"model_type": "smollm3", "no_rope_layers": [int(bool(each)) for each in has_rope]}


def phi3(r: Reader) -> Json:
    heads = read_heads(r)
    for layer in r.layers():
        layer.modules(NORMS | OUTPUT | {"attn_qkv": "self_attn.qkv_proj"})
        layer.modules({"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"})
    config = model(r) | heads.config | {"model_type": "phi3", ORIGINAL: original_positions(r)}
    usual = 2047 if config["max_position_embeddings"] == 4096 else 0  # the first files of Phi-3 4k name no window
    return config | {
        "intermediate_size": r.size("feed_forward_length"),
        "rope_parameters": read_rope(r, heads.dim),
        "sliding_window": r.keys.integer("attention.sliding_window", usual, minimum=0) or None,
    }


def gpt_oss(r: Reader) -> Json:
    heads, (count, per_token) = read_heads(r), read_experts(r)
    for layer in r.layers():
        layer.modules({"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"})
        attention(layer, heads, bias=True)
        layer.modules(OUTPUT, bias=True)
        layer.take("attn_sinks.weight", "self_attn.sinks")
        width = experts(layer, "mlp.router", bias=True)
    r.keys.asked |= {"feed_forward_length", "expert_feed_forward_length"}
    rope = read_rope(r, heads.dim, truncate=False)
    r.require("rope.freq_base_swa", rope["rope_theta"])
    config = model(r) | heads.config | read_windows(r, 2) | {"model_type": "gpt_oss", "rope_parameters": rope}
    return config | {"intermediate_size": width, "num_local_experts": count, "num_experts_per_tok": per_token}


def attending(r: Reader, qkv_bias: bool = False, output_bias: bool = False, layers: list[int] | None = None) -> Json:
    """Takes all but the MLPs. If only some `layers` attend, it leaves the others' mixers too."""
    heads = read_heads(r, layers)
    for layer in r.layers():
        layer.modules(NORMS)
    for layer in map(r.layer, layers or range(r.num_layers)):
        attention(layer, heads, qkv_bias, paired=True)
        layer.modules(OUTPUT, output_bias)
    sizes = {"intermediate_size": r.size("feed_forward_length"), "rope_parameters": read_rope(r, heads.dim)}
    return model(r) | heads.config | sizes


def _dense(r: Reader, qkv_bias: bool = False, output_bias: bool = False, mlp_bias: bool = False) -> Json:
    for layer in r.layers():
        mlp(layer, bias=mlp_bias)
    return attending(r, qkv_bias, output_bias)


def _biased(r: Reader) -> Json:
    attention_bias, mlp_bias = has_bias(r, "attn_output"), has_bias(r, "ffn_down")
    return _dense(r, attention_bias, attention_bias, mlp_bias) | {
        "attention_bias": attention_bias,
        "mlp_bias": mlp_bias,
    }


def _mixtral(r: Reader) -> Json:
    count, per_token = read_experts(r)
    for layer in r.layers():
        if layer.has("ffn_down.0.weight"):
            _experts_apart(layer, count)
        else:
            experts(layer, "block_sparse_moe.gate")
    return attending(r) | {"model_type": "mixtral", "num_local_experts": count, "num_experts_per_tok": per_token}


def _experts_apart(layer: Layer, count: int) -> None:
    """As Mixtral's first files have them."""
    layer.modules({"ffn_gate_inp": "block_sparse_moe.gate"})
    for expert in range(count):
        names = enumerate(("gate", "down", "up"), start=1)
        layer.modules({f"ffn_{name}.{expert}": f"block_sparse_moe.experts.{expert}.w{i}" for i, name in names})
