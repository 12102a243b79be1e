"""The sizes of published models, as config.json gives them."""

_COMMON = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
LLAMA_8B = {
    **_COMMON,
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
LLAMA_70B = {
    **LLAMA_8B,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
SMOLLM2_360M = {
    **LLAMA_8B,
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
}
QWEN3_5 = {
    **_COMMON,
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262144,
}
MIXTRAL = {
    **LLAMA_8B,
    "model_type": "mixtral",
    "vocab_size": 32000,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
}
# Dense models of about 0.9B weights, with one width and vocabulary, and each family's published head shapes.
LLAMA_1B = {
    **LLAMA_8B,
    "vocab_size": 32016,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 14,
    "tie_word_embeddings": True,
}
LATENT_1B = {  # DeepSeek-V2-Lite's first layer
    **LLAMA_1B,
    "model_type": "deepseek_v2",
    "intermediate_size": 10944,
    "num_hidden_layers": 11,
    "first_k_dense_replace": 11,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
MAMBA_1B = {  # Granite 4.0 H Micro's layers
    **LLAMA_1B,
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 11,
    "layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 5,
    "position_embedding_type": "nope",
    "attention_multiplier": 1 / 64,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 8192,
    "mamba_n_heads": 64,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
}
QWEN4_1B = {  # transformers' defaults
    **LLAMA_1B,
    "model_type": "qwen4_text",
    "intermediate_size": 10240,
    "num_hidden_layers": 8,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    "linear_num_value_heads": 32,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 16,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
SIGLIP_400M = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 364,
    "patch_size": 14,
}
