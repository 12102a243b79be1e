"""Each `model_type` as data. The tests hold every entry against transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_LAYER = "model.layers.{layer}"
# The checkpoint's module for each role in `tensors.py`.
LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": f"{_LAYER}.input_layernorm",
    "mlp_norm": f"{_LAYER}.post_attention_layernorm",
    **{role: f"{_LAYER}.self_attn.{role}" for role in ("q_norm", "k_norm")},
    **{role: f"{_LAYER}.self_attn.{role}_proj" for role in ("q", "k", "v", "o")},
    **{role: f"{_LAYER}.mlp.{role}_proj" for role in ("gate", "up", "down")},
}


def _expert_names(module: str, gate: str, up: str, down: str) -> dict[str, str]:
    projections = {"expert_gate": gate, "expert_up": up, "expert_down": down}
    names = {role: f"{_LAYER}.{module}.experts.{{expert}}.{name}" for role, name in projections.items()}
    return names | {"router": f"{_LAYER}.{module}.gate"}


@dataclass(frozen=True)
class Family:
    """How a `model_type` differs from Llama."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' values for keys that a config leaves out
    fixed: Mapping[str, Any] = field(default_factory=dict)  # values that hold whatever a config says
    names: Mapping[str, str] = field(default_factory=LLAMA_NAMES.copy)
    qkv_bias: bool = False  # even without `attention_bias`
    qk_norm: bool = False
    experts: bool = False


_NO_BIAS = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_WINDOW_EVERYWHERE = {"max_window_layers": 0, "layer_types": None}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES = {
    "llama": Family(defaults={"max_position_embeddings": 2048}, fixed={"use_sliding_window": False}),
    "mistral": Family(
        defaults=_MISTRAL | {"sliding_window": 4096},
        fixed=_NO_BIAS | {"use_sliding_window": True, "max_window_layers": 0},
    ),
    "mixtral": Family(
        defaults=_MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2},
        fixed=_NO_BIAS | _WINDOW_EVERYWHERE | {"use_sliding_window": True, "norm_topk_prob": True},
        experts=True,
        names=LLAMA_NAMES | _expert_names("block_sparse_moe", "w1", "w3", "w2"),
    ),
    "qwen2": Family(defaults=_QWEN, fixed=_NO_BIAS, qkv_bias=True),
    "qwen3": Family(defaults=_QWEN | {"head_dim": 128}, fixed={"mlp_bias": False}, qk_norm=True),
    "qwen3_moe": Family(
        defaults=_QWEN
        | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        fixed=_WINDOW_EVERYWHERE | {"mlp_bias": False},
        qk_norm=True,
        experts=True,
        names=LLAMA_NAMES | _expert_names("mlp", "gate_proj", "up_proj", "down_proj"),
    ),
}
