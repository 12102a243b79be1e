"""Tiny checkpoints whose every value is an integer times a power of two, so that they are the same on every machine."""

import hashlib
from dataclasses import dataclass, field, replace

import torch

from tests.support.checkpoints import edit_config, read_tensors, write_checkpoint, write_tensors

VOCAB_SIZE = 400
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 192, "intermediate_size": 288}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
BIASES = {"attention_bias": True, "mlp_bias": True}


@dataclass(frozen=True)
class Model:
    family: str
    flags: tuple = ()
    config: dict = field(default_factory=dict)
    fp8_scales: str | None = None  # published as fp8, with a scale for each of the "rows" or "blocks"


# Every family, weight format, KV format and kind of rope is in at least one.
MODELS = {
    "llama-bf16": Model("llama", config={"tie_word_embeddings": True, "rope_scaling": LLAMA3_ROPE}),
    "llama-published-fp8-rows": Model(
        "llama", config=BIASES | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, fp8_scales="rows"
    ),
    "mistral-fp16-kv-e5m2": Model("mistral", ("--dtype", "float16", "--kv-cache-dtype", "fp8_e5m2")),
    "mixtral-fp8": Model("mixtral", ("--quantize", "fp8")),
    "qwen2-fp32": Model("qwen2", ("--dtype", "float32"), {"rope_scaling": YARN_ROPE}),
    "qwen3-int8-kv-e4m3": Model("qwen3", ("--quantize", "int8", "--kv-cache-dtype", "fp8_e4m3fn")),
    "qwen3_moe-bf16": Model("qwen3_moe", config={"mlp_only_layers": [0], "norm_topk_prob": False}),
    "qwen3_moe-published-fp8-blocks": Model("qwen3_moe", fp8_scales="blocks"),
}
MODELS |= {
    "llama-int4": Model("llama", ("--quantize", "int4")),
    **{
        f"{name}-float": replace(MODELS[name], flags=(*MODELS[name].flags, "--arithmetic", "float"))
        for name in ("llama-bf16", "qwen3-int8-kv-e4m3", "qwen3_moe-bf16")
    },
}


def integers(name, *shape):
    """From 0 to 255, by a hash of the name: no library's generator is involved."""
    data = hashlib.shake_128(name.encode()).digest(torch.Size(shape).numel())
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(shape).float()


def write_model(folder, model):
    write_checkpoint(folder, model.family, **SIZES, **model.config)
    tensors = {}
    for name, tensor in read_tensors(folder).items():
        values = integers(name, *tensor.shape) - 128
        if name.endswith("norm.weight"):
            tensors[name] = (1 + values.div(4, rounding_mode="floor") / 128).bfloat16()
        elif model.fp8_scales and name.endswith("_proj.weight"):
            rows, columns = tensor.shape
            grid = (rows, 1) if model.fp8_scales == "rows" else (-(-rows // 128), -(-columns // 128))
            tensors[name] = values.div(8, rounding_mode="floor").to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = (128 + integers(f"{name}_scale", *grid)) / 2**15
        else:
            tensors[name] = (values / (1024 if ".layers." in name else 512)).bfloat16()
    write_tensors(folder, tensors)
    if model.fp8_scales:
        block = [128, 128] if model.fp8_scales == "blocks" else None
        edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return folder
