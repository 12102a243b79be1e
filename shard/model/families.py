"""Each `model_type` as data: its traits, each a constant or a rule over the config.

A trait is a field of a class in `spec.py`: of `ModelSpec` if it has no prefix, of `AttentionSpec` after `attention.`,
of `DeltaSpec` after `delta.`, and of `MlpSpec` after `mlp.`, `experts.` and `shared.`. Besides those, `recurrent` and
`routed` say which a layer has, and each `requires.KEY` lists the only values of that key of the config that are served.
"""

import math
from typing import Any

from lockstep.kernels.layouts import MAX_KEY_DIM, MAX_TAPS, SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, NormKind
from lockstep.shard.model import names
from lockstep.shard.model.rope import Rope, alibi_slopes
from lockstep.shard.model.rules import (
    FULL,
    LINEAR,
    SLIDING,
    Config,
    activation,
    flag,
    head_dim,
    integer,
    inverse_root,
    number,
    optional,
    partial_rope,
    rope,
    rope_positions,
    window_by_type,
    window_everywhere,
)
from lockstep.shard.model.spec import LayerInputSpec

Traits = dict[str, Any]


def biases(attention: Any, mlp: Any) -> Traits:
    return {"attention.qkv_bias": attention, "attention.output_bias": attention, "mlp.bias": mlp}


LLAMA: Traits = biases(flag("attention_bias"), flag("mlp_bias")) | {
    "names": names.LLAMA,
    "vocab_size": integer("vocab_size"),
    "hidden_size": integer("hidden_size"),
    "num_heads": integer("num_attention_heads"),
    "num_kv_heads": lambda c: c.integer("num_key_value_heads", c.integer("num_attention_heads")),
    "head_dim": head_dim,
    "norm_eps": number("rms_norm_eps"),
    "tied": flag("tie_word_embeddings"),
    "max_positions": rope_positions,
    "attention.rope": rope,
    "attention.window": None,
    "attention.qk_norm": False,
    "mlp.width": integer("intermediate_size"),
    "mlp.activation": activation("hidden_act"),
}
UNBIASED = LLAMA | biases(False, False)
PLAIN_MLP = LLAMA | {"mlp.bias": False}
WINDOW: Traits = {"attention.window": window_everywhere}
LOCAL_AND_GLOBAL: Traits = {"attention.window": window_by_type}
PARTIAL_ROPE: Traits = {"attention.rope": partial_rope}
QK_NORM: Traits = {"attention.qk_norm": True}

EXPERTS: Traits = {
    "routed": True,
    "experts.width": integer("intermediate_size"),
    "experts.activation": activation("hidden_act"),
    "experts.num_experts": integer("num_local_experts"),
    "experts.per_token": integer("num_experts_per_tok"),
    "experts.normalize": True,
}
QWEN_EXPERTS = EXPERTS | {
    "names": names.QWEN_MOE,
    "routed": lambda c: (
        c.layer not in c.items("mlp_only_layers", int) and (c.layer + 1) % c.integer("decoder_sparse_step", 1) == 0
    ),
    "experts.width": integer("moe_intermediate_size"),
    "experts.num_experts": integer("num_experts"),
    "experts.normalize": flag("norm_topk_prob"),
}
QWEN_SHARED_EXPERT = QWEN_EXPERTS | {
    "experts.shared_weight": True,
    "shared.width": integer("shared_expert_intermediate_size"),
    "shared.activation": activation("hidden_act"),
}
QWEN3_5 = PLAIN_MLP | LOCAL_AND_GLOBAL | PARTIAL_ROPE | QK_NORM | {
    "requires.hidden_act": ("silu",),
    "names": names.QWEN3_5,
    "zero_centred": True,
    "mtp_layers": lambda c: c.integer("mtp_num_hidden_layers", 1, minimum=0),
    "attention.gated": True,
    "recurrent": lambda c: c.layer_type == LINEAR,
    "delta.key_heads": integer("linear_num_key_heads"),
    "delta.value_heads": integer("linear_num_value_heads"),
    "delta.key_dim": lambda c: c.integer("linear_key_head_dim", maximum=MAX_KEY_DIM),
    "delta.value_dim": integer("linear_value_head_dim"),
    "delta.taps": lambda c: c.integer("linear_conv_kernel_dim", minimum=2, maximum=MAX_TAPS),
}  # fmt: skip

MISTRAL = UNBIASED | {"attention.window": lambda c: (window_by_type if c.has("layer_types") else window_everywhere)(c)}
GRANITE = LLAMA | {
    "embedding_scale": number("embedding_multiplier"),
    "residual_scale": number("residual_multiplier"),
    "logit_scale": lambda c: 1 / c.number("logits_scaling"),
    "attention.scale": number("attention_multiplier"),
}
OLMO2 = PLAIN_MLP | QK_NORM | {"names": names.GEMMA2, "norm_places": "after", "attention.qk_norm_weights": "row"}

GEMMA = PLAIN_MLP | {
    "requires.use_bidirectional_attention": (False, "vision"),
    "zero_centred": True,
    "embedding_scale": lambda c: math.sqrt(c.integer("hidden_size")),
}
GEMMA2 = GEMMA | LOCAL_AND_GLOBAL | {
    "names": names.GEMMA2,
    "norm_places": "both",
    "logit_cap": optional("final_logit_softcapping"),
    "attention.scale": inverse_root("query_pre_attn_scalar"),
    "mlp.activation": activation("hidden_activation"),
}  # fmt: skip

LAYER_NORM: Traits = {"norm": NormKind.LAYER, "norm_bias": True, "norm_eps": number("layer_norm_epsilon")}
UNGATED = LLAMA | LAYER_NORM | biases(True, True) | {"mlp.activation": activation("hidden_act", gated=False)}
NO_ROPE: Traits = {"attention.rope": None, "max_positions": integer("max_position_embeddings")}
GPT = UNGATED | NO_ROPE | {
    "mlp.width": lambda c: c.integer("n_inner", 4 * c.integer("hidden_size")),
    "mlp.activation": activation("activation_function", gated=False),
}  # fmt: skip
COHERE = PLAIN_MLP | {
    "names": names.COHERE,
    "norm": NormKind.LAYER,
    "norm_eps": number("layer_norm_eps"),
    "parallel": True,
    "logit_scale": number("logit_scale"),
    "attention.interleaved": True,
}


def _gpt2_scale(c: Config) -> float:
    scale = 1 / math.sqrt(head_dim(c)) if c.flag("scale_attn_weights") else 1.0
    return scale / (c.layer + 1) if c.flag("scale_attn_by_inverse_layer_idx") else scale


def _query_growth(c: Config) -> tuple[float, int] | None:
    parameters = c.child("rope_scaling")
    if not parameters.values.get("llama_4_scaling_beta"):
        return None
    return parameters.number("llama_4_scaling_beta"), parameters.integer("original_max_position_embeddings")


def _falcon_names(c: Config) -> names.Names:
    if c.flag("new_decoder_architecture") and c.integer("num_ln_in_parallel_attn", 2) == 2:
        return names.BLOOM.plus(attention_norm=".ln_attn", mlp_norm=".ln_mlp")
    return names.BLOOM.plus(mlp_norm=".input_layernorm") if c.flag("parallel_attn") else names.BLOOM


def _falcon_slopes(c: Config) -> tuple[float, ...] | None:
    return alibi_slopes(c.integer("num_attention_heads"), scale=1 / math.sqrt(head_dim(c))) if c.flag("alibi") else None


def _gemma4_own(c: Config, key: str, older_key: str | None) -> int | None:
    """A size in which the layer differs from the model."""
    if c.has("per_layer_config"):
        layers = c.child("per_layer_config")
        own = next((layers.child(name) for name in layers.values if name.isdecimal() and int(name) == c.layer), None)
        return own.integer(key) if own and own.has(key) else None
    return c.integer(older_key) if c.layer_type == FULL and older_key and c.has(older_key) else None


def _gemma4_head_dim(c: Config) -> int | None:
    return _gemma4_own(c, "head_dim", "global_head_dim")


def _gemma4_kv_from(c: Config) -> int | None:
    """The last layers read the cache of the last layer of their type that has one."""
    owners = c.items("layer_types", str)[: c.integer("num_hidden_layers") - c.integer("num_kv_shared_layers", 0, 0)]
    if c.layer < len(owners):
        return None
    if c.layer_type not in owners or c.integer("num_kv_shared_layers") >= c.integer("num_hidden_layers"):
        raise c.invalid("num_kv_shared_layers", "few enough to leave a layer of each type with a cache of its own")
    return max(index for index, kind in enumerate(owners) if kind == c.layer_type)


def _gemma4_width(c: Config) -> int:
    return c.integer("intermediate_size") * (
        2 if c.flag("use_double_wide_mlp") and _gemma4_kv_from(c) is not None else 1
    )


def _gemma4_inputs(c: Config) -> LayerInputSpec | None:
    if not (width := c.integer("hidden_size_per_layer_input", 0, minimum=0)):
        return None
    vocab_size = c.integer("vocab_size_per_layer_input", minimum=c.integer("vocab_size"))
    return LayerInputSpec(width, vocab_size, activation("hidden_activation", gated=False)(c))


# fmt: off
FAMILIES: dict[str, Traits] = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "ministral": MISTRAL,
    "ministral3": UNBIASED | WINDOW | {"query_growth": _query_growth},
    "mixtral": UNBIASED | WINDOW | EXPERTS | {"names": names.MIXTRAL},

    "qwen2": UNBIASED | LOCAL_AND_GLOBAL | {"attention.qkv_bias": True},
    "qwen2_moe": UNBIASED | LOCAL_AND_GLOBAL | QWEN_SHARED_EXPERT | {"attention.qkv_bias": flag("qkv_bias")},
    "qwen3": PLAIN_MLP | LOCAL_AND_GLOBAL | QK_NORM,
    "qwen3_moe": PLAIN_MLP | WINDOW | QK_NORM | QWEN_EXPERTS,
    "qwen3_next": QWEN3_5 | QWEN_SHARED_EXPERT | {"names": names.QWEN3_NEXT},
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5 | QWEN_SHARED_EXPERT | {"names": names.QWEN3_5, "routed": True, "experts.normalize": True},

    # The first Gemma's configs say `gelu`, and mean its approximation.
    "gemma": GEMMA | {"requires.hidden_act": ("gelu_pytorch_tanh", "gelu"), "mlp.activation": Activation.GEGLU_TANH},
    "gemma2": GEMMA2 | {"attention.cap": optional("attn_logit_softcapping")},
    "gemma3": GEMMA2 | QK_NORM,
    "gemma4": GEMMA2 | QK_NORM | EXPERTS | {
        "names": names.GEMMA4,
        "zero_centred": False,
        "layer_inputs": _gemma4_inputs,
        "layer_scalars": True,
        "attention.scale": 1.0,
        "attention.head_dim": _gemma4_head_dim,
        "attention.num_kv_heads": lambda c: _gemma4_own(
            c, "num_key_value_heads", "num_global_key_value_heads" if c.flag("attention_k_eq_v") else None
        ),
        "attention.rope": lambda c: rope(c, dim=_gemma4_head_dim(c)),
        "attention.kv_from": _gemma4_kv_from,
        "attention.value_norm": True,
        "attention.values_are_keys": lambda c: c.flag("attention_k_eq_v") and c.layer_type == FULL,
        "mlp.width": _gemma4_width,
        "routed": flag("enable_moe_block"),
        "experts.width": integer("moe_intermediate_size"),
        "experts.activation": activation("hidden_activation"),
        "experts.num_experts": integer("num_experts"),
        "experts.per_token": integer("top_k_experts"),
        "experts.own_norms": True,
        "shared.width": _gemma4_width,
        "shared.activation": activation("hidden_activation"),
    },

    "gpt_oss": PLAIN_MLP | LOCAL_AND_GLOBAL | EXPERTS | {
        "requires.swiglu_alpha": (SWIGLU_ALPHA,),
        "requires.swiglu_limit": (SWIGLU_LIMIT,),
        "names": names.GPT_OSS,
        "attention.sinks": True,
        "experts.activation": Activation.CLAMPED_SWIGLU,
        "experts.bias": True,
    },
    "glm4": PLAIN_MLP | PARTIAL_ROPE | {
        "names": names.GLM4,
        "norm_places": "both",
        "attention.output_bias": False,
        "attention.interleaved": True,
    },
    "glm4_moe": PLAIN_MLP | PARTIAL_ROPE | QWEN_EXPERTS | {
        "requires.n_group": (1,),
        "names": names.GLM4_MOE,
        "attention.output_bias": False,
        "attention.qk_norm": flag("use_qk_norm"),
        "routed": lambda c: c.layer >= c.integer("first_k_dense_replace", minimum=0),
        "experts.num_experts": integer("n_routed_experts"),
        "experts.sigmoid": True,
        "experts.scale": number("routed_scaling_factor"),
        "shared.width": lambda c: c.integer("moe_intermediate_size") * c.integer("n_shared_experts"),
        "shared.activation": activation("hidden_act"),
    },
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS | {"names": names.GRANITE_MOE},
    "olmo2": OLMO2,
    "olmo3": OLMO2 | LOCAL_AND_GLOBAL,
    "phi3": UNBIASED | WINDOW | PARTIAL_ROPE | {"names": names.PHI3},
    "smollm3": LLAMA | LOCAL_AND_GLOBAL | {
        "attention.rope": lambda c: rope(c) if c.by_layer("no_rope_layers", int) else None,
    },
    "cohere": COHERE | {"attention.qk_norm": flag("use_qk_norm"), "attention.qk_norm_weights": "by head"},
    "cohere2": COHERE | LOCAL_AND_GLOBAL | {"attention.rope": lambda c: rope(c) if c.layer_type == SLIDING else None},

    "gpt2": GPT | {"names": names.GPT2, "position_offset": 0, "attention.scale": _gpt2_scale},
    "gpt_bigcode": GPT | {
        "names": names.BIGCODE,
        "num_kv_heads": lambda c: 1 if c.flag("multi_query") else c.integer("num_attention_heads"),
        "position_offset": 0,
        "attention.scale": lambda c: None if c.flag("scale_attn_weights") else 1.0,
    },
    "gptj": GPT | biases(False, True) | {
        "names": names.GPTJ,
        "parallel": True,
        "head_bias": True,
        "attention.rope": lambda c: Rope("default", 10_000.0, dim=c.integer("rotary_dim", maximum=head_dim(c))),
        "attention.interleaved": True,
    },
    "opt": GPT | biases(flag("enable_bias"), flag("enable_bias")) | {
        "requires.do_layer_norm_before": (True,),
        "requires._remove_final_layer_norm": (False,),
        "requires.layer_norm_elementwise_affine": (True,),
        "requires.word_embed_proj_dim": lambda c: (c.integer("hidden_size"),),
        "names": names.OPT,
        "norm_eps": 1e-5,
        "position_offset": 2,
        "mlp.width": integer("ffn_dim"),
    },
    "starcoder2": UNGATED | WINDOW | biases(flag("use_bias"), flag("use_bias")) | {
        "names": names.STARCODER2,
        "norm_eps": number("norm_epsilon"),
    },
    "gpt_neox": UNGATED | PARTIAL_ROPE | biases(flag("attention_bias"), True) | {
        "names": names.NEOX,
        "norm_eps": number("layer_norm_eps"),
        "parallel": flag("use_parallel_residual"),
    },
    "phi": UNGATED | PARTIAL_ROPE | {
        "names": names.PHI,
        "norm_eps": number("layer_norm_eps"),
        "parallel": True,
        "head_bias": True,
        "attention.qk_norm": flag("qk_layernorm"),
    },
    "falcon": UNGATED | biases(flag("bias"), flag("bias")) | {
        "names": _falcon_names,
        "num_kv_heads": lambda c: (
            1 if c.flag("multi_query") and not c.flag("new_decoder_architecture") else c.integer("num_kv_heads")
        ),
        "parallel": lambda c: c.flag("parallel_attn") or c.flag("new_decoder_architecture"),
        "slopes": _falcon_slopes,
        "attention.rope": lambda c: None if c.flag("alibi") else rope(c),
        "mlp.width": integer("ffn_hidden_size"),
        "mlp.activation": activation("activation", gated=False),
    },
    "bloom": UNGATED | NO_ROPE | {
        "requires.apply_residual_connection_post_layernorm": (False,),
        "names": names.BLOOM,
        "max_positions": lambda c: c.integer("max_position_embeddings", 2048),  # the length that it was trained at
        "embedding_norm": True,
        "slopes": lambda c: alibi_slopes(c.integer("num_attention_heads")),
        "mlp.width": lambda c: 4 * c.integer("hidden_size"),
        "mlp.activation": Activation.GELU_TANH,
    },
    "mpt": UNGATED | NO_ROPE | biases(False, False) | {
        "requires.no_bias": (True,),
        "requires.logit_scale": (None,),
        "requires.attn_config.alibi": (True,),
        "requires.attn_config.attn_type": ("multihead_attention",),
        "requires.attn_config.qk_ln": (False,),
        "requires.attn_config.prefix_lm": (False,),
        "names": names.MPT,
        "max_positions": lambda c: c.integer("max_position_embeddings", c.integer("max_seq_len")),
        "norm_bias": False,
        "slopes": lambda c: alibi_slopes(c.integer("n_heads"), c.child("attn_config").integer("alibi_bias_max")),
        "attention.scale": lambda c: optional("softmax_scale")(c.child("attn_config")),
        "attention.clip": lambda c: optional("clip_qkv")(c.child("attn_config")),
        "mlp.width": lambda c: c.integer("expansion_ratio") * c.integer("hidden_size"),
        "mlp.activation": Activation.GELU,
    },
}
# fmt: on

# The types that wrap a language model, and the type of their `text_config` if it names none.
MULTIMODAL = {"mistral3": "mistral"} | {name: f"{name}_text" for name in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")}

# Why a type is refused, by a pattern that matches it or one of its config's keys.
REFUSALS = {
    "kv_lora_rank|deepseek_v[23]": "uses latent attention",
    ".*mamba.*|jamba|bamba|nemotron_h|granitemoehybrid|falcon_h1": "has Mamba layers",
    "llama4.*": "is Llama 4, with chunked attention",
    "is_encoder_decoder|.*berta?|.*bert_.*|electra|mpnet|m?t5|m?bart|whisper": "has an encoder",
    "vision_config": "reads images",
}
