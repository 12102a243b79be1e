"""A tiny checkpoint as llama.cpp's converter would write it. The tensors' names come from the `gguf` package."""

import math
import re

import gguf
import torch

from tests.support.checkpoints import read_tensors
from tests.support.gguf_files import quantized, write_gguf
from tests.support.gguf_tokenizers import tokenizer_metadata

# By `model_type`, where the architecture is not that without its underscores.
ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "ministral3": "mistral3", "gpt_oss": "gpt-oss"}
ARCHITECTURES |= {"qwen2_5_vl": "qwen2vl", "granitemoeshared": "granitemoe", "gemma4_unified": "gemma4"}
PAIRED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
HYBRIDS = ("qwen3next", "qwen35", "qwen35moe")
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.temperature_scale": "llama_4_scaling_beta",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "rope.freq_base": "rope_theta",
    "ssm.conv_kernel": "linear_conv_kernel_dim mamba_d_conv",
    "ssm.state_size": "linear_key_head_dim mamba_d_state",
    "ssm.group_count": "linear_num_key_heads mamba_n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_n_heads",
}
SCALING = {"type": "rope_type", "factor": "factor", "original_context_length": "original_max_position_embeddings"}
SCALING |= {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_log_multiplier": "mscale_all_dim"}
# What the converter calls a tensor before it looks up its name.
SPELLINGS = {
    r"language_model\.": "",
    r"(sinks|layer_scalar|experts\.(gate_up|down)_proj)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
    r"dt_bias$": "dt_proj.bias",
    r"router\.per_expert_scale": "experts.down_proj.scale",
    r"router\.scale": "router.proj.scale",
    r"block_sparse_moe\.input_linear": "mlp.experts.gate_up_proj",
    r"block_sparse_moe\.output_linear": "mlp.experts.down_proj",
    r"block_sparse_moe(\.experts\.\d+)\.w1": r"mlp\1.gate_proj",
    r"block_sparse_moe(\.experts\.\d+)\.w2": r"mlp\1.down_proj",
    r"block_sparse_moe(\.experts\.\d+)\.w3": r"mlp\1.up_proj",
    r"shared_mlp\.input_linear": "mlp.shared_expert.gate_up_proj",
    r"shared_mlp\.output_linear": "mlp.shared_expert.down_proj",
}
MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}


def write_converted(folder, path, kind="F32"):
    """`kind` is that of the matrices whose rows are whole blocks of 32. Routers and convolutions stay in F32."""
    architecture, keys, tensors = converted(folder)
    for name, values in tensors.items():
        if values.ndim > 1 and values.shape[-1] % 32 == 0 and not re.search("gate_inp|conv1d|ssm_norm|bias", name):
            tensors[name] = quantized(values, kind)
    return write_parts(folder, path, architecture, keys, tensors)


def write_parts(folder, path, architecture, keys, tensors):
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()} | tokenizer_metadata(folder)
    return write_gguf(path, architecture, metadata, tensors)


def converted(folder):
    """The architecture, the keys without its prefix, and the tensors in float32."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder).get_text_config().to_dict()
    family = config["model_type"].removesuffix("_text")
    architecture = ARCHITECTURES.get(family, family.replace("_", ""))
    if family == "granitemoehybrid":
        architecture = "granitemoe" if config["num_local_experts"] else "granite"
        architecture = "granitehybrid" if "linear_attention" in config["layer_types"] else architecture
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    config = (
        config | rope | {"head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]}
    )
    keys, tensors = _keys(architecture, config), _tensors(architecture, config, read_tensors(folder))
    if any("nextn" in name for name in tensors):
        keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
    if architecture == "gemma4":
        keys |= _gemma4_keys(config, tensors)
    tensors |= _rope_tensors(config, keys["attention.key_length"])
    return architecture, keys, {name: tensor.float().numpy() for name, tensor in tensors.items()}


def _keys(architecture, c):
    keys = {key: c[name] for key, names in KEYS.items() for name in names.split() if c.get(name) is not None}
    if c["rope_type"] in ("linear", "yarn"):
        keys |= {f"rope.scaling.{key}": c[name] for key, name in SCALING.items() if name in c}
    if c["rope_type"] == "longrope":
        original = c["original_max_position_embeddings"]
        amplitude = math.sqrt(math.log(c["max_position_embeddings"], original))
        keys |= {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": amplitude}
    keys["rope.dimension_count"] = int(c["head_dim"] * c.get("partial_rotary_factor", 1))
    if architecture in ("phi3", "gpt-oss", "gemma3", "gemma4"):
        keys["attention.sliding_window"] = c["sliding_window"]
    if architecture == "smollm3":
        keys["attention.rope_pattern"] = list(map(bool, c["no_rope_layers"]))
    if architecture in HYBRIDS:
        keys["ssm.inner_size"] = c["linear_num_value_heads"] * c["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = [each == "linear_attention" for each in c["layer_types"]]
    if c["model_type"] == "granitemoehybrid":
        keys["rope.scaling.finetuned"] = c["position_embedding_type"] == "rope"
        keys["ssm.inner_size"] = c["mamba_expand"] * c["hidden_size"]
        keys["attention.head_count_kv"] = [
            c["num_key_value_heads"] * (each != "linear_attention") for each in c["layer_types"]
        ]
    return keys


def _gemma4_keys(c, tensors):
    def heights(module):
        return [len(tensors.get(f"blk.{i}.{module}.weight", ())) for i in range(c["num_hidden_layers"])]

    dims = heights("attn_q_norm")
    keys = dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), dims[-1])
    return keys | {
        **{f"{key}_swa": dims[0] for key in keys},
        "attention.head_count_kv": [
            rows // dim or c["num_key_value_heads"] for rows, dim in zip(heights("attn_k"), dims, strict=True)
        ],
        "attention.sliding_window_pattern": [each == "sliding_attention" for each in c["layer_types"]],
        "feed_forward_length": heights("ffn_up"),
    }


def _rope_tensors(c, dim):
    if c["rope_type"] == "longrope":
        return {f"rope_factors_{each}.weight": torch.tensor(c[f"{each}_factor"]) for each in ("long", "short")}
    pairs = torch.arange(dim // 2)
    if c["rope_type"] == "proportional":
        return {"rope_freqs.weight": torch.where(pairs < c["partial_rotary_factor"] * len(pairs), 1, 1e30)}
    if c["rope_type"] == "llama3":
        turns = c["rope_theta"] ** (-2 * pairs / dim) * c["original_max_position_embeddings"] / math.tau
        kept = ((turns - c["low_freq_factor"]) / (c["high_freq_factor"] - c["low_freq_factor"])).clamp(0, 1)
        return {"rope_freqs.weight": 1 / (kept + (1 - kept) / c["factor"])}
    return {}


def _tensors(architecture, c, original):
    layers, stacks = c["num_hidden_layers"], {}
    for name in sorted(original, key=lambda name: (len(name), name)):  # experts in their order
        if "visual" in name:
            continue
        tensor = original[name].float()
        if found := re.fullmatch(r"mtp\.(?:layers\.0\.(.*)|(\w+)\.weight)", name):
            name = f"model.layers.{layers}.{found[1]}" if found[1] else f"blk.{layers}.nextn.{MTP[found[2]]}.weight"
        for old, new in SPELLINGS.items():
            name = re.sub(old, new, name)
        if architecture.startswith("granite") and not c.get("num_local_experts"):
            name = name.replace("shared_expert.", "")
        for part, values in _stored(architecture, c, name, tensor).items():
            stacks.setdefault(re.sub(r"experts\.\d+", "experts.*", part), []).append(values)
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, layers + 1), {}
    for name, parts in stacks.items():
        stored = names.get_name(name.replace(".*", ""), try_suffixes=(".weight", ".bias", ".scale"))
        tensors[stored or name] = torch.stack(parts) if "*" in name else parts[0]
    return tensors


def _stored(architecture, c, name, tensor):
    if architecture in PAIRED and re.search(r"\.[qk]_proj\.", name):
        tensor = tensor.unflatten(0, (-1, 2, c["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
    if architecture in ("gemma3", *HYBRIDS) and name.endswith("norm.weight") and "linear_attn" not in name:
        tensor = tensor + 1
    if architecture == "gpt-oss" and "experts" in name:
        tensor = tensor.mT if name.endswith("weight") else tensor
        tensor = torch.cat([tensor[:, ::2], tensor[:, 1::2]], dim=1) if "gate_up" in name else tensor
    if (
        architecture == "qwen3vlmoe"
        and "experts" in name
        and tensor.shape[2 if "gate_up" in name else 1] != c["hidden_size"]
    ):
        tensor = tensor.mT
    if "gate_up_proj" in name and architecture not in ("phi3", "gemma4"):
        halves = tensor.chunk(2, dim=int("experts" in name))
        return {name.replace("gate_up", half): values for half, values in zip(("gate", "up"), halves, strict=True)}
    if ".mamba." in name:
        shapes = {"A_log": (-1, 1), "D": (-1, 1), "norm.weight": (c["mamba_n_groups"], -1)}
        tensor = -tensor.exp() if name.endswith("A_log") else tensor.squeeze()
        return {name: tensor.reshape(shapes.get(name.partition(".mamba.")[2], tensor.shape))}
    return _recurrent(architecture, c, name, tensor) if "linear_attn" in name else {name: tensor}


def _recurrent(architecture, c, name, tensor):
    key_heads, key_dim = c["linear_num_key_heads"], c["linear_key_head_dim"]
    width = c["linear_num_value_heads"] * c["linear_value_head_dim"]
    tensor = -tensor.exp() if name.endswith("A_log") else tensor.squeeze()
    if "qkvz" in name:
        parts = tensor.unflatten(0, (key_heads, -1)).split([key_dim] * 2 + [width // key_heads] * 2, dim=1)
        *qkv, z = (part.flatten(0, 1) for part in parts)
        return {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}
    if architecture == "qwen3next" or ".norm." in name:
        return {name: tensor}

    def tiled(rows):
        return (
            rows.unflatten(0, (key_heads, c["linear_num_value_heads"] // key_heads, -1)).transpose(0, 1).flatten(0, 2)
        )

    if "out_proj" in name:
        return {name: tiled(tensor.T).T}
    return {name: torch.cat([tensor[:-width], tiled(tensor[-width:])])}
