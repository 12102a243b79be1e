"""The tiny configs of the families with latent attention."""

HEADS = {"num_key_value_heads": None, "intermediate_size": 104, "q_lora_rank": 40, "kv_lora_rank": 48}
HEADS |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 20}
EXPERTS = HEADS | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GROUPS = EXPERTS | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "mscale": 1.0, "mscale_all_dim": 0.707}
LONGROPE = {"type": "longrope", "original_max_position_embeddings": 256}
LONGROPE |= dict.fromkeys(("short_factor", "long_factor"), (1.0, 1.5, 2.0, 4.0))

LATENT_MODELS = {
    "deepseek_v2": GROUPS | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0, "rope_scaling": YARN},
    "deepseek_v2-lite": EXPERTS | {"q_lora_rank": None, "attention_bias": True, "mlp_bias": True},
    "deepseek_v3": GROUPS | {"rope_scaling": YARN},
    "glm4_moe_lite": EXPERTS | {"num_key_value_heads": 6, "rope_interleave": False, "attention_bias": True},
    "mistral4": EXPERTS | {"rope_parameters": YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.3}},
    "axk1": GROUPS | {"num_key_value_heads": 6},
    # At the usual width, two experts' scores for one golden token are 4e-5 apart, and rounding picks between them.
    "sarvam_mla": EXPERTS
    | {"q_lora_rank": None, "intermediate_size": 112, "rope_scaling": YARN | {"type": "deepseek_yarn"}},
    "youtu": HEADS | {"num_key_value_heads": 6, "pad_token_id": None},  # transformers would zero its row on loading
    "minicpm3": HEADS | {"rope_scaling": LONGROPE, "max_position_embeddings": 256, "dim_model_base": 64},
}
