"""Tiny checkpoints with the tensor names and config keys of published repositories.

transformers does not write them: what it saves today differs from what was uploaded, in names, keys and orientation.
Sizes and token ids are scaled down. Of a tower, a few tensors stand for all.
"""

import json
import re
from dataclasses import dataclass, field

import torch

from tests.golden.models import integers
from tests.support.checkpoints import SPECIAL_TOKENS, write_tensors, write_tokenizer
from tests.support.families import FULL, LINEAR, QWEN_TOWER, SLIDING

VOCAB, HIDDEN, WIDE, DIM, EXPERTS, NARROW = 300, 96, 104, 24, 4, 40
EOS = 2  # the tokenizer's own


@dataclass(frozen=True)
class Layout:
    config: dict
    tensors: dict  # shapes, by names in which `{a,b}` stands for each choice
    generation: dict | None
    stops: set
    unused: dict = field(default_factory=dict)  # tensors that are published, though text does not need them


def expanded(shapes):
    def names(pattern):
        head, *rest = re.split(r"{(.*?)}", pattern, maxsplit=1)
        return [head + choice + tail for choice in rest[0].split(",") for tail in names(rest[1])] if rest else [head]

    return {name: shape for pattern, shape in shapes.items() for name in names(pattern)}


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def norms(*names):
    return {f"{name}.weight": (HIDDEN,) for name in names}


def attention(dim=DIM, kv_heads=2, kv="{k,v}", normed=None, query_parts=1):
    shapes = {"q_proj.weight": (query_parts * 6 * dim, HIDDEN), "o_proj.weight": (HIDDEN, 6 * dim)}
    shapes |= {f"{kv}_proj.weight": (kv_heads * dim, HIDDEN)} if kv else {}
    return under("self_attn", shapes | ({f"{normed}_norm.weight": (dim,)} if normed else {}))


def mlp(module="mlp", width=WIDE):
    return under(module, {"{gate,up}_proj.weight": (width, HIDDEN), "down_proj.weight": (HIDDEN, width)})


def decoder(prefix, *layers):
    shapes = {"embed_tokens.weight": (VOCAB, HIDDEN)} | norms("norm")
    for index, layer in enumerate(layers):
        shapes |= under(f"layers.{index}", layer)
    return under(prefix, shapes)


def causal(architecture, model_type, **keys):
    return {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type, "torch_dtype": "bfloat16"} | keys


def multimodal(architecture, model_type, text, tower, **keys):
    outer = {"architectures": [f"{architecture}ForConditionalGeneration"], "model_type": model_type}
    return outer | {"text_config": {"model_type": f"{model_type}_text"} | text, "vision_config": tower} | keys


SIZES = {"hidden_size": HIDDEN, "intermediate_size": WIDE, "num_hidden_layers": 2, "vocab_size": VOCAB}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 1e-6}
SIZES |= {"attention_dropout": 0.0, "initializer_range": 0.02, "use_cache": True}
SILU = SIZES | {"hidden_act": "silu", "bos_token_id": 1, "eos_token_id": EOS}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
HEAD, NORMS = {"lm_head.weight": (VOCAB, HIDDEN)}, norms("{input,post_attention}_layernorm")
ROUTER = {"mlp.gate.weight": (EXPERTS, HIDDEN)}
APART = ROUTER | mlp("mlp.experts.{0,1,2,3}", NARROW)
STACKED = {"experts.gate_up_proj": (EXPERTS, 2 * NARROW, HIDDEN), "experts.down_proj": (EXPERTS, HIDDEN, NARROW)}
TURNED = {name: (count, width, height) for name, (count, height, width) in STACKED.items()}

LLAMA_LAYER = NORMS | attention() | mlp()
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = causal("Llama", "llama", **SILU, rope_theta=5e5, rope_scaling=LLAMA3_ROPE | {"rope_type": "llama3"})
LLAMA3 |= {"attention_bias": False, "mlp_bias": False, "pretraining_tp": 1, "eos_token_id": [5, 6, EOS]}
LLAMA3_GENERATION = {"do_sample": True, "eos_token_id": [5, 6, EOS], "temperature": 0.6, "top_p": 0.9}
MISTRAL = SILU | {"head_dim": DIM, "rope_theta": 1e9, "sliding_window": None}

QWEN3 = SILU | {"attention_bias": False, "head_dim": DIM, "rope_theta": 1000000}
NO_WINDOW = {"max_window_layers": 2, "sliding_window": None, "use_sliding_window": False, "rope_scaling": None}
QWEN_EXPERTS = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": NARROW}
QWEN3_EXPERTS = QWEN_EXPERTS | {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
QWEN_GENERATION = {"do_sample": True, "eos_token_id": [EOS, 0], "temperature": 0.6, "top_k": 20, "top_p": 0.95}
QWEN3_MIXER = NORMS | attention(normed="{q,k}")
QWEN2_LAYER = NORMS | attention(16) | mlp() | {"self_attn.q_proj.bias": (96,), "self_attn.{k,v}_proj.bias": (32,)}
MROPE = {"mrope_interleaved": True, "mrope_section": [1, 1, 1], "rope_type": "default"}
QWEN3_VL = QWEN3 | {"dtype": "bfloat16", "rope_scaling": MROPE | {"mrope_section": [4, 4, 4]}}
VISUAL = {"model.visual.blocks.0.norm1.weight": (16,)}

QWEN3_5 = SIZES | {"attention_bias": False, "attn_output_gate": True, "dtype": "bfloat16", "eos_token_id": 0}
QWEN3_5 |= {"full_attention_interval": 2, "layer_types": [LINEAR, FULL], "head_dim": DIM, "hidden_act": "silu"}
QWEN3_5 |= {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "mamba_ssm_dtype": "float32"}
QWEN3_5 |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
QWEN3_5 |= {"rope_parameters": MROPE | {"rope_theta": 10000000, "partial_rotary_factor": 0.25}}
QWEN3_5_MOE = {key: value for key, value in QWEN3_5.items() if key != "intermediate_size"} | QWEN_EXPERTS
QWEN3_5_MOE |= {"shared_expert_intermediate_size": 56, "router_aux_loss_coef": 0.001}
QWEN3_6 = {"output_gate_type": "swish", "partial_rotary_factor": 0.25, "pad_token_id": None, "bos_token_id": 0}
DELTA = {"{A_log,dt_bias}": (6,), "conv1d.weight": (112, 1, 4), "norm.weight": (8,), "out_proj.weight": (HIDDEN, 48)}
DELTA |= {"in_proj_qkv.weight": (112, HIDDEN), "in_proj_z.weight": (48, HIDDEN), "in_proj_{a,b}.weight": (6, HIDDEN)}
SHARED = mlp("mlp.shared_expert", 56) | {"mlp.shared_expert_gate.weight": (1, HIDDEN)}


def qwen3_5(architecture, model_type, text, tied, feed_forward, mtp_feed_forward, generation):
    gated = NORMS | attention(normed="{q,k}", query_parts=2)
    tensors = decoder("model.language_model", NORMS | under("linear_attn", DELTA) | feed_forward, gated | feed_forward)
    mtp = norms("norm", "pre_fc_norm_{embedding,hidden}") | {"fc.weight": (HIDDEN, 2 * HIDDEN)}
    tensors |= under("mtp", mtp | under("layers.0", gated | mtp_feed_forward)) | ({} if tied else HEAD)
    config = multimodal(architecture, model_type, text, QWEN_TOWER, tie_word_embeddings=tied)
    return Layout(config, tensors, generation, {0, EOS}, VISUAL)


GEMMA_NORMS = NORMS | norms("{pre,post}_feedforward_layernorm")
GEMMA3_LAYER = GEMMA_NORMS | attention(normed="{q,k}") | mlp()
# Gemma 3's larger configs leave out whatever is transformers' default, so the sixth layer is the first global one.
GEMMA3 = {key: SIZES[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")}
GEMMA3 |= {"head_dim": DIM, "query_pre_attn_scalar": 11, "sliding_window": 20, "vocab_size": VOCAB}
GEMMA3_1B = SIZES | GEMMA3 | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "rope_scaling": None}
GEMMA3_1B |= {"cache_implementation": "hybrid", "hidden_activation": "gelu_pytorch_tanh", "sliding_window_pattern": 2}
GEMMA3_1B |= {"rope_local_base_freq": 10000, "rope_theta": 1000000, "eos_token_id": [EOS, 6]}
GEMMA3_GENERATION = {"cache_implementation": "hybrid", "do_sample": True, "eos_token_id": [EOS, 6], "top_k": 64}

GEMMA4_ROPES = {FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"}}
GEMMA4_ROPES |= {SLIDING: {"rope_theta": 1e4, "rope_type": "default"}}
GEMMA4 = SIZES | {"attention_bias": False, "attention_k_eq_v": True, "dtype": "bfloat16", "eos_token_id": EOS}
GEMMA4 |= {"enable_moe_block": False, "num_experts": None, "top_k_experts": None, "final_logit_softcapping": 30.0}
GEMMA4 |= {"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
GEMMA4 |= {"hidden_activation": "gelu_pytorch_tanh", "layer_types": [SLIDING, FULL], "rope_parameters": GEMMA4_ROPES}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCAB, "use_double_wide_mlp": False}
GEMMA4 |= {"sliding_window": 20, "tie_word_embeddings": True, "use_bidirectional_attention": "vision"}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": NARROW}
GEMMA4_E2B = {"attention_k_eq_v": False, "num_global_key_value_heads": None, "use_bidirectional_attention": None}
GEMMA4_E2B |= {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
GEMMA4_E2B |= {"hidden_size_per_layer_input": 12, "use_double_wide_mlp": True, "expert_intermediate_size": None}
GEMMA4_MIXERS = attention(16, normed="{q,k}"), attention(32, 1, kv="k", normed="{q,k}")
GEMMA4_EXPERTS = STACKED | norms("pre_feedforward_layernorm_2", "post_feedforward_layernorm_{1,2}")
GEMMA4_EXPERTS |= under(
    "router", {"proj.weight": (EXPERTS, HIDDEN), "scale": (HIDDEN,), "per_expert_scale": (EXPERTS,)}
)
PER_LAYER = {"per_layer_input_gate.weight": (12, HIDDEN), "per_layer_projection.weight": (HIDDEN, 12)}
PER_LAYER |= norms("post_per_layer_input_norm")
PER_LAYER_INPUTS = {"embed_tokens_per_layer.weight": (VOCAB, 48), "per_layer_model_projection.weight": (48, HIDDEN)}
PER_LAYER_INPUTS |= {"per_layer_projection_norm.weight": (12,)}
SHARED_KV = {"2.self_attn.{k,v}_proj.weight": (32, HIDDEN), "2.self_attn.k_norm.weight": (16,)}
SHARED_KV |= {"3.self_attn.{k,v}_proj.weight": (64, HIDDEN), "3.self_attn.k_norm.weight": (32,)}
EMBED_VISION = {"model.embed_vision.embedding_projection.weight": (HIDDEN, 16)}


def gemma4(text, layers, inputs=None, unused=EMBED_VISION, types=("Gemma4", "gemma4"), tower=TOWER):
    config = multimodal(*types, GEMMA4 | text, tower, audio_config=None, dtype="bfloat16", tie_word_embeddings=True)
    tensors = decoder("model.language_model", *(GEMMA_NORMS | {"layer_scalar": (1,)} | layer for layer in layers))
    generation = {"do_sample": True, "eos_token_id": [EOS, 6, 5], "temperature": 1.0, "top_k": 64, "top_p": 0.95}
    return Layout(config, tensors | under("model.language_model", inputs or {}), generation, {EOS, 5, 6}, unused)


GPT_OSS = SILU | {"attention_bias": True, "head_dim": DIM, "layer_types": [SLIDING, FULL], "sliding_window": 20}
GPT_OSS |= {"experts_per_token": 2, "num_experts_per_tok": 2, "num_local_experts": EXPERTS, "swiglu_limit": 7.0}
GPT_OSS |= {"intermediate_size": NARROW, "initial_context_length": 32, "rope_theta": 150000}
GPT_OSS_ROPE = {"beta_fast": 32.0, "beta_slow": 1.0, "factor": 8.0, "original_max_position_embeddings": 32}
GPT_OSS |= {"rope_scaling": GPT_OSS_ROPE | {"rope_type": "yarn", "truncate": False}, "tie_word_embeddings": False}
GPT_OSS_LAYER = NORMS | attention() | under("mlp", TURNED | {"router.weight": (EXPERTS, HIDDEN)})
GPT_OSS_LAYER |= under("self_attn", {"q_proj.bias": (144,), "{k,v}_proj.bias": (48,), "o_proj.bias": (HIDDEN,)})
GPT_OSS_LAYER |= {"self_attn.sinks": (6,), "mlp.router.bias": (EXPERTS,)}
GPT_OSS_LAYER |= under("mlp.experts", {"gate_up_proj_bias": (EXPERTS, 2 * NARROW), "down_proj_bias": (EXPERTS, HIDDEN)})

LATENT = SILU | {"num_key_value_heads": 6, "attention_bias": False, "tie_word_embeddings": False, "kv_lora_rank": 48}
LATENT |= {"qk_nope_head_dim": DIM, "qk_rope_head_dim": 8, "v_head_dim": 20, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": NARROW, "moe_layer_freq": 1}
DEEPSEEK_ROPE = {"beta_fast": 32, "beta_slow": 1, "factor": 8, "original_max_position_embeddings": 32, "type": "yarn"}
DEEPSEEK_V3 = LATENT | {"q_lora_rank": 32, "n_group": 2, "topk_group": 1, "n_shared_experts": 1, "ep_size": 1}
DEEPSEEK_V3 |= {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1}
DEEPSEEK_V3 |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "rope_theta": 10000}
DEEPSEEK_V3 |= {"rope_scaling": DEEPSEEK_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0}}
LATENT_MIXER = {"q_a_proj.weight": (32, HIDDEN), "q_a_layernorm.weight": (32,), "q_b_proj.weight": (6 * 32, 32)}
LATENT_MIXER |= {"kv_a_proj_with_mqa.weight": (56, HIDDEN), "kv_a_layernorm.weight": (48,)}
LATENT_MIXER = NORMS | under("self_attn", LATENT_MIXER | {"kv_b_proj.weight": (6 * 44, 48), "o_proj.weight": (96, 120)})
DEEPSEEK_LAYER = LATENT_MIXER | APART | mlp("mlp.shared_experts", NARROW)
DEEPSEEK_LAYER |= {"mlp.gate.e_score_correction_bias": (EXPERTS,)}
TRAILING_HEAD = DEEPSEEK_LAYER | norms("{enorm,hnorm,shared_head.norm}") | {"eh_proj.weight": (HIDDEN, 2 * HIDDEN)}

LAYOUTS = {
    "DeepSeek-V3": Layout(
        causal("DeepseekV3", "deepseek_v3", **DEEPSEEK_V3),
        decoder("model", LATENT_MIXER | mlp(), DEEPSEEK_LAYER, TRAILING_HEAD) | HEAD,
        {"do_sample": True, "eos_token_id": EOS, "temperature": 0.6, "top_p": 0.95},
        {EOS},
        {"model.layers.2.{embed_tokens,shared_head.head}.weight": (VOCAB, HIDDEN)},
    ),
    "Llama-3.1-8B": Layout(
        LLAMA3 | {"tie_word_embeddings": False},
        decoder("model", *[NORMS | attention(16) | mlp()] * 2) | HEAD,
        LLAMA3_GENERATION,
        {EOS, 5, 6},
    ),
    "Llama-3.2-3B": Layout(
        LLAMA3 | {"head_dim": DIM, "tie_word_embeddings": True},
        decoder("model", *[LLAMA_LAYER] * 2),
        LLAMA3_GENERATION,
        {EOS, 5, 6},
    ),
    "Devstral-Small-2507": Layout(
        causal("Mistral", "mistral", **MISTRAL, tie_word_embeddings=False),
        decoder("model", *[LLAMA_LAYER] * 2) | HEAD,
        {"_from_model_config": True, "eos_token_id": EOS},
        {EOS},
    ),
    # Its config does not say that the head is its own.
    "Mistral-Small-3.2-24B": Layout(
        multimodal("Mistral3", "mistral3", MISTRAL | {"model_type": "mistral"}, TOWER | {"model_type": "pixtral"}),
        under("language_model", decoder("model", *[LLAMA_LAYER] * 2) | HEAD),
        {"_from_model_config": True, "eos_token_id": EOS},
        {EOS},
        {"vision_tower.ln_pre.weight": (16,), "multi_modal_projector.norm.weight": (16,)},
    ),
    "Qwen3-8B": Layout(
        causal("Qwen3", "qwen3", **QWEN3, **NO_WINDOW, tie_word_embeddings=False),
        decoder("model", *[QWEN3_MIXER | mlp()] * 2) | HEAD,
        QWEN_GENERATION,
        {0, EOS},
    ),
    "Qwen3-235B-A22B": Layout(
        causal("Qwen3Moe", "qwen3_moe", **QWEN3, **NO_WINDOW, **QWEN3_EXPERTS, tie_word_embeddings=False),
        decoder("model", *[QWEN3_MIXER | APART] * 2) | HEAD,
        QWEN_GENERATION,
        {0, EOS},
    ),
    "Qwen2.5-VL-7B": Layout(
        causal("", "qwen2_5_vl", **SILU, **NO_WINDOW, rope_theta=1e6, tie_word_embeddings=False)
        | {"architectures": ["Qwen2_5_VLForConditionalGeneration"], "vision_config": QWEN_TOWER}
        | {"sliding_window": 20, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
        decoder("model", *[QWEN2_LAYER] * 2) | HEAD,
        QWEN_GENERATION,
        {0, EOS},
        {"visual.blocks.0.norm1.weight": (16,)},
    ),
    "Qwen3-VL-2B": Layout(
        multimodal("Qwen3VL", "qwen3_vl", QWEN3_VL, QWEN_TOWER, tie_word_embeddings=True),
        decoder("model.language_model", *[QWEN3_MIXER | mlp()] * 2),
        QWEN_GENERATION,
        {0, EOS},
        VISUAL,
    ),
    "Qwen3-VL-235B-A22B": Layout(
        multimodal("Qwen3VLMoe", "qwen3_vl_moe", QWEN3_VL | QWEN3_EXPERTS, QWEN_TOWER, tie_word_embeddings=False),
        decoder("model.language_model", *[QWEN3_MIXER | ROUTER | under("mlp", TURNED)] * 2) | HEAD,
        QWEN_GENERATION,
        {0, EOS},
        VISUAL,
    ),
    # Without a generation config, only the tokenizer names the end of a turn.
    "Qwen3.5-4B": qwen3_5("Qwen3_5", "qwen3_5", QWEN3_5, True, mlp(), mlp(), generation=None),
    "Qwen3.5-35B-A3B": qwen3_5(
        *("Qwen3_5Moe", "qwen3_5_moe", QWEN3_5_MOE, False),
        *(ROUTER | under("mlp", STACKED) | SHARED, APART | SHARED, QWEN_GENERATION),
    ),
    "Qwen3.6-35B-A3B": qwen3_5(
        *("Qwen3_5Moe", "qwen3_5_moe", QWEN3_5_MOE | QWEN3_6, False),
        *[ROUTER | under("mlp", STACKED) | SHARED] * 2,
        QWEN_GENERATION,
    ),
    "Qwen3.6-27B,Qwen3.8-27B": qwen3_5("Qwen3_5", "qwen3_5", QWEN3_5 | QWEN3_6, False, mlp(), mlp(), QWEN_GENERATION),
    "gemma-3-1b": Layout(
        causal("Gemma3", "gemma3_text", **GEMMA3_1B), decoder("model", *[GEMMA3_LAYER] * 2), GEMMA3_GENERATION, {EOS, 6}
    ),
    "gemma-3-27b": Layout(
        multimodal(
            *("Gemma3", "gemma3"),
            GEMMA3 | {"num_hidden_layers": 7, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
            TOWER | {"model_type": "siglip_vision_model", "image_size": 32, "vision_use_head": False},
            eos_token_id=[EOS, 6],
            torch_dtype="bfloat16",
        ),
        decoder("language_model.model", *[GEMMA3_LAYER] * 7),
        GEMMA3_GENERATION,
        {EOS, 6},
        {"vision_tower.vision_model.post_layernorm.weight": (16,)},
    ),
    "gemma-4-E2B": gemma4(
        GEMMA4_E2B,
        [attention(dim, normed="{q,k}") | mlp() | PER_LAYER for dim in (16, 32)]
        + [attention(dim, kv=None, normed="q") | mlp(width=2 * WIDE) | PER_LAYER for dim in (16, 32)],
        PER_LAYER_INPUTS,
        unused=EMBED_VISION | under("model.language_model.layers", SHARED_KV),
    ),
    "gemma-4-12B": gemma4(
        {},
        [mixer | mlp() for mixer in GEMMA4_MIXERS],
        unused=EMBED_VISION | {"model.vision_embedder.patch_dense.bias": (16,)},
        types=("Gemma4Unified", "gemma4_unified"),
        tower={"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2},
    ),
    "gemma-4-26B-A4B": gemma4(GEMMA4_MOE, [mixer | mlp() | GEMMA4_EXPERTS for mixer in GEMMA4_MIXERS]),
    "gemma-4-31B": gemma4({}, [mixer | mlp() for mixer in GEMMA4_MIXERS]),
    # With its experts in bfloat16, as fine-tunes have them.
    "gpt-oss-20b": Layout(
        causal("GptOss", "gpt_oss", **GPT_OSS),
        decoder("model", *[GPT_OSS_LAYER] * 2) | HEAD,
        {"do_sample": True, "eos_token_id": [EOS, 0, 5]},
        {0, EOS, 5},
    ),
}


def write_layout(folder, layout):
    def values(name, shape):
        gain = len(shape) == 1 and re.search("norm|scal", name)
        return ((integers(name, *shape) - 128) / 512 + bool(gain)).to(torch.bfloat16)

    shapes = expanded(layout.tensors | layout.unused)
    write_tensors(folder, {name: values(name, shape) for name, shape in shapes.items()}, files=2)
    write_tokenizer(folder, "byte-level", VOCAB, list(SPECIAL_TOKENS))
    (folder / "config.json").write_text(json.dumps(layout.config))
    if layout.generation:
        (folder / "generation_config.json").write_text(json.dumps(layout.generation))
    return folder
