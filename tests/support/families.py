"""A tiny checkpoint of every family, as transformers saves it. Its values are the same on every machine."""

import json

import torch

from tests.golden.models import integers
from tests.support.checkpoints import SPECIAL_TOKENS, read_tensors, write_tensors, write_tokenizer
from tests.support.latent import LATENT_MODELS

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
SIZES = {
    "vocab_size": 300,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WIDE = {"intermediate_size": 104}
GROUPED = WIDE | {"num_key_value_heads": 2}
WINDOWS = GROUPED | {"sliding_window": 20, "layer_types": [SLIDING, FULL]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
SHARED = GROUPED | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 56}
HYBRID = GROUPED | {
    "head_dim": 32,
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
QWEN4 = HYBRID | {"hc_lowrank": 20, "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32}
QWEN4 |= {"indexer_budget": 32, "indexer_compress_ratio": 4, "rope_parameters": {"partial_rotary_factor": 0.5}}
NGRAMS = {"ple_embed_dim": 80, "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 3}
GEMMA = WINDOWS | {"head_dim": 24, "query_pre_attn_scalar": 11}
GEMMA4 = WINDOWS | {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": 300}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 1.5, "residual_multiplier": 0.6, "attention_multiplier": 0.2}
GRANITE_SHARED = GROUPED | GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 56}
GRANITE4 = GRANITE_SHARED | {"layer_types": ["attention"] * 2, "mamba_n_heads": 8}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16}
NEMOTRON = GROUPED | {"head_dim": 24, "mamba_num_heads": 6, "mamba_head_dim": 20, "n_groups": 2, "ssm_state_size": 24}
QWEN3_VL = GROUPED | {"head_dim": 24, "rope_scaling": {"rope_type": "default", "mrope_section": [4, 4, 4]}}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
LONGROPE = {
    "max_position_embeddings": 256,
    "original_max_position_embeddings": 64,
    "rope_parameters": {
        "rope_type": "longrope",
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.25, 1.5, 1.75, 2.0, 2.5],
        "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 9.0],
    },
}

# The part of a name before any dash is the `model_type`.
MODELS = {
    "gemma": GROUPED | {"head_dim": 24},
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 6.0},
    "gemma3_text": GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4_text-shared-kv": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 12, "use_double_wide_mlp": True, "final_logit_softcapping": 6.0},
    "gemma4_text-experts": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    # At a width of 40, two experts' logits for one golden token are 4e-5 apart, and rounding picks between them.
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 56},
    "gemma4_unified_text": WINDOWS
    | {"head_dim": 16, "global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "phi3": GROUPED | LONGROPE | {"sliding_window": 20},
    "granite": GROUPED | GRANITE,
    "granitemoe": GROUPED | GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoeshared": GRANITE_SHARED,
    "granitemoehybrid-dense": GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "granitemoehybrid-experts": GRANITE4 | {"position_embedding_type": "nope"},
    "granitemoehybrid-mamba": GRANITE4 | MAMBA | {"layer_types": ["mamba", "attention"], "mamba_chunk_size": 16},
    "bamba": GROUPED | MAMBA | {"attn_layer_indices": [0], "mamba_chunk_size": 16, "mamba_proj_bias": True},
    "nemotron_h": NEMOTRON | {"num_hidden_layers": 4, "hybrid_override_pattern": "M*M-", "chunk_size": 16},
    "nemotron_h-experts": NEMOTRON
    | EXPERTS
    | {"num_hidden_layers": 3, "hybrid_override_pattern": "*EM", "chunk_size": 16, "time_step_limit": [0.5, 1.5]}
    | {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5, "use_conv_bias": False}
    | {"moe_shared_expert_intermediate_size": 56, "moe_latent_size": 32},
    "olmo2": GROUPED,
    "olmo3": WINDOWS | {"rope_scaling": YARN},
    "smollm3": GROUPED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 20},
    "ministral": WINDOWS | {"head_dim": 24},
    "ministral3": GROUPED | {"head_dim": 24, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}},
    "glm4": GROUPED | {"head_dim": 24},
    "glm4_moe": GROUPED | EXPERTS | {"n_routed_experts": 5, "routed_scaling_factor": 2.5, "use_qk_norm": True},
    "gpt_oss": WINDOWS | {"head_dim": 24, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": SHARED | {"use_sliding_window": True, "sliding_window": 20},
    "qwen2_5_vl_text": GROUPED | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
    "qwen3_vl_text": QWEN3_VL,
    "qwen3_vl_moe_text": QWEN3_VL | EXPERTS | {"num_experts": 4},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | SHARED | {"layer_types": [FULL, LINEAR]},
    "qwen3_next": HYBRID | SHARED,
    "qwen4_text": QWEN4 | {"hc_count": 3},
    "qwen4_moe_text": QWEN4
    | SHARED
    | NGRAMS
    | {"layer_types": [FULL, LINEAR], "ple_layer_ids": [2], "output_gate_type": "sigmoid"},
    "lfm2": GROUPED | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 8},
    "lfm2_moe": GROUPED
    | EXPERTS
    | {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "num_dense_layers": 1, "num_experts": 5}
    | {"routed_scaling_factor": 1.5},
    "lfm3": WINDOWS | {"num_hidden_layers": 4, "layer_types": ["conv", FULL, SLIDING, "conv"], "head_dim": 24},
    **LATENT_MODELS,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": {},
    "gpt_bigcode-all-heads": {"multi_query": False},
    "starcoder2": GROUPED | {"sliding_window": 20},
    "gpt_neox": WIDE,
    "gpt_neox-sequential": WIDE | {"use_parallel_residual": False},
    "gptj": {"rotary_dim": 12},
    "falcon": {},
    "falcon-40b": {"new_decoder_architecture": True, "num_kv_heads": 2},
    # transformers rounds these slopes to bfloat16, which leaves those of eight heads as they are.
    "falcon-alibi": {
        "alibi": True,
        "bias": True,
        "multi_query": False,
        "parallel_attn": False,
        "num_attention_heads": 8,
    },
    "phi": GROUPED | {"qk_layernorm": True},
    "cohere": GROUPED | {"use_qk_norm": True, "logit_scale": 0.75},
    "cohere2": WINDOWS | {"logit_scale": 0.75},
    "opt": {"ffn_dim": 104},
    "bloom": {},
    "mpt": {"attn_config": {"clip_qkv": 1.5, "softmax_scale": 0.3}},
}


def tiny_config(name, **changes):
    from transformers import AutoConfig

    return AutoConfig.for_model(name.partition("-")[0], **json.loads(json.dumps(SIZES | MODELS[name] | changes)))


def write_family(folder, name, **changes):
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = tiny_config(name, **changes)
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return write_saved(folder, AutoModelForCausalLM.from_config(config))
    if config.model_type == "mistral4":  # transformers lists it only among the models that read images
        return write_saved(folder, AutoModelForImageTextToText.from_config(config))
    # Qwen-VL's text has a head only beside a tower.
    whole = AutoConfig.for_model(config.model_type.removesuffix("_text"), text_config=config, vision_config=QWEN_TOWER)
    return write_saved(folder, AutoModelForImageTextToText.from_config(whole))


def write_saved(folder, model):
    """Each value is replaced: a norm's weight lies around what it started as, and the others around 0."""
    model.bfloat16().save_pretrained(folder)
    tensors, hashing = {}, {}
    for name, tensor in read_tensors(folder).items():
        if tensor.dtype == torch.int64:  # the numbers of Qwen4's n-gram hash
            hashing[name] = tensor
            continue
        values = integers(name, *tensor.shape) - 128
        if tensor.dim() == 1 or "norm" in name:
            tensors[name] = (
                values / (32 if "sinks" in name else 512) + bool((tensor == 1).all()) - 2 * ("A_log" in name)
            )
        else:
            tensors[name] = values / (64 if "experts" in name and "bias" in name else 512)
    write_tensors(folder, {name: tensor.to(torch.bfloat16) for name, tensor in tensors.items()} | hashing)
    write_tokenizer(folder, "byte-level", SIZES["vocab_size"], list(SPECIAL_TOKENS))
    return folder
