"""Gemma 3 and 4."""

from lockstep.proto.source.gguf.architectures.common import (
    FULL,
    OUTPUT,
    QK_NORMS,
    SLIDING,
    Heads,
    attention,
    experts,
    less_one,
    mlp,
    model,
    read_experts,
    read_heads,
    read_windows,
)
from lockstep.proto.source.gguf.architectures.reading import Layer, Reader
from lockstep.proto.source.gguf.architectures.rope import read_rope
from lockstep.proto.source.interface import Json

_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_EXPERT_NORMS = {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
_INPUTS = {"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection", "post_norm": "post_per_layer_input_norm"}
_LAYERS_OF_27B = 62  # that size scales its scores otherwise, which no file says


def gemma3(r: Reader) -> Json:
    heads = read_heads(r)
    for layer in r.layers():
        layer.modules(_NORMS | QK_NORMS, undo=less_one)
        attention(layer, heads)
        layer.modules(OUTPUT)
        mlp(layer)
    config = model(r, less_one) | heads.config | _shared_keys(r, heads.dim)
    scalar = config["hidden_size"] // heads.queries if r.num_layers == _LAYERS_OF_27B else heads.dim
    sizes = {"intermediate_size": r.size("feed_forward_length"), "query_pre_attn_scalar": scalar}
    return config | sizes | {"model_type": "gemma3_text"}


def gemma4(r: Reader) -> Json:
    config = model(r) | _shared_keys(r, r.keys.integer("attention.key_length")) | _per_layer_inputs(r)
    types, (count, per_token) = config["layer_types"], read_experts(r)
    if types[-1] != FULL:  # transformers would make it so
        raise r.keys.unsupported("attention.sliding_window_pattern")
    sliding, full = ([i for i, each in enumerate(types) if each == kind] for kind in (SLIDING, FULL))
    heads = {SLIDING: read_heads(r, sliding, "_swa"), FULL: read_heads(r, full)}
    r.require("rope.dimension_count_swa", heads[SLIDING].dim)
    num_shared = r.keys.integer("attention.shared_kv_layers", 0, minimum=0, maximum=r.num_layers - 1)
    num_owners = r.num_layers - num_shared
    keys_serve = r.has(f"blk.{full[0]}.attn_k.weight") and not r.has(f"blk.{full[0]}.attn_v.weight")
    for index, (layer, kind) in enumerate(zip(r.layers(), types, strict=True)):
        _attention(layer, heads[kind], index < num_owners, keys_serve and kind == FULL)
        layer.modules(_NORMS | OUTPUT)
        layer.take("layer_output_scale.weight", "layer_scalar")
        mlp(layer)
        if count:
            config |= {"num_experts": count, "top_k_experts": per_token, "moe_intermediate_size": _experts(layer)}
    r.drop(r"blk\.\d+\.attn_(k|v|k_norm)\.weight")  # of the layers that read another's cache
    width = r.size("feed_forward_length", layers=range(num_owners))
    return config | {
        **heads[SLIDING].config,
        "model_type": "gemma4_text",
        "global_head_dim": heads[FULL].dim,
        "num_global_key_value_heads": heads[FULL].keys,
        "attention_k_eq_v": keys_serve,
        "num_kv_shared_layers": num_shared,
        "intermediate_size": width,
        "use_double_wide_mlp": r.size("feed_forward_length", layers=[r.num_layers - 1]) != width,
        "enable_moe_block": bool(count),
    }


def _shared_keys(r: Reader, head_dim: int) -> Json:
    local = {"rope_type": "default", "rope_theta": r.keys.number("rope.freq_base_swa", 10_000.0)}
    return read_windows(r, 6) | {
        "rope_parameters": {FULL: read_rope(r, head_dim, base=1e6), SLIDING: local},
        "final_logit_softcapping": r.number("final_logit_softcapping"),
    }


def _attention(layer: Layer, heads: Heads, has_keys: bool, keys_serve: bool) -> None:
    if has_keys and not keys_serve:
        attention(layer, heads)
    else:
        height = heads.keys * heads.dim
        layer.cut("attn_qkv", {"attn_q": heads.queries * heads.dim, "attn_k": height, "attn_v": height})
        layer.modules({f"attn_{each}": f"self_attn.{each}_proj" for each in "qk"[: 1 + has_keys]})
        if has_keys and layer.has("attn_v.weight"):
            raise layer.reader.misshapen(f"{layer.stored}attn_v.weight")
    layer.modules(QK_NORMS if has_keys else {"attn_q_norm": QK_NORMS["attn_q_norm"]})


def _per_layer_inputs(r: Reader) -> Json:
    config = {"hidden_size_per_layer_input": r.keys.integer("embedding_length_per_layer_input", 0, minimum=0)}
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = r.rows("per_layer_token_embd.weight")
        r.take("per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight")
        r.take("per_layer_model_proj.weight", "model.per_layer_model_projection.weight")
        r.take("per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight")
        for layer in r.layers():
            layer.modules(_INPUTS)
    return config


def _experts(layer: Layer) -> int:
    layer.reader.keys.asked.add("expert_feed_forward_length")
    layer.modules(_EXPERT_NORMS)
    layer.take("ffn_gate_inp.scale", "router.scale")
    layer.take("ffn_down_exps.scale", "router.per_expert_scale")
    return experts(layer, "router.proj", "experts.gate_up_proj")
