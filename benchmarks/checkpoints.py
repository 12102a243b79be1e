"""Seeded random checkpoints of real shapes, written a layer at a time, with a tokenizer that needs no download."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Shapes = dict[str, tuple[int, ...]]

IMAGE_TOKENS = ("<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>", "<row_1_col_2>")
IMAGE_TEMPLATE = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"


def write_checkpoint(folder: Path, config: dict[str, Any], device: str = "cpu") -> Path:
    """Unless the folder has it already."""
    if (folder / "config.json").exists():
        return folder
    _write_weights(folder, _files(config), device)
    _write_tokenizer(folder, config["vocab_size"])
    (folder / "config.json").write_text(json.dumps({**config, "eos_token_id": 0}))
    return folder


def write_idefics3(folder: Path, text: dict[str, Any], tower: dict[str, Any], device: str = "cpu") -> Path:
    """It cuts an image that is twice as wide as high into two tiles."""
    decoder = (
        {name.replace("model.", "model.text_model."): shape for name, shape in file.items()} for file in _files(text)
    )
    _write_weights(folder, [*decoder, _tower(tower, text["hidden_size"])], device)
    _write_tokenizer(folder, text["vocab_size"], IMAGE_TOKENS)
    (folder / "chat_template.jinja").write_text(IMAGE_TEMPLATE)
    edges = {"size": 2 * tower["image_size"], "max_image_size": tower["image_size"]}
    processor = {name: {"longest_edge": edge} for name, edge in edges.items()}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    config = {"model_type": "idefics3", "text_config": text, "vision_config": tower, "scale_factor": 2}
    ids = {"image_token_id": text["vocab_size"] - len(IMAGE_TOKENS), "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps({**config, **ids, "torch_dtype": text["torch_dtype"]}))
    return folder


def write_adapter(folder: Path, config: dict[str, Any], rank: int = 8) -> Path:
    """For a dense model's attention and MLP."""
    tensors, generator = {}, torch.Generator().manual_seed(1)
    folder.mkdir(exist_ok=True)
    for name, shape in (item for file in _files(config) for item in file.items() if "_proj" in item[0]):
        for half, size in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
            tensors[f"base_model.model.{name.removesuffix('weight')}lora_{half}.weight"] = _random(size, generator)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 2}))
    return folder


def streamed_bytes(config: dict[str, Any]) -> int:
    """What a dense model reads for each token: every weight but the embedding."""
    shapes = [shape for file in _files(config) for name, shape in file.items() if "embed" not in name]
    return 2 * sum(torch.Size(shape).numel() for shape in shapes)


def vocabulary(size: int) -> list[str]:
    pieces = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    return pieces + [f"Ġw{index}" for index in range(len(pieces), size)]


def _files(config: dict[str, Any]) -> Iterator[Shapes]:
    hidden, inner, experts = config["hidden_size"], config["intermediate_size"], config.get("num_local_experts")
    dim = config.get("head_dim", hidden // config["num_attention_heads"])
    query, kv = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    layer: Shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{name}_proj": (kv if name in "kv" else query, hidden) for name in "qkv"}
    layer["self_attn.o_proj"] = hidden, query
    vectors: Shapes = {}
    if heads := config.get("linear_num_value_heads"):  # every layer gets the tensors of both kinds
        values, channels = 128 * heads, 128 * (heads + 2 * config.get("linear_num_key_heads", 16))
        layer |= {"self_attn.q_proj": (2 * query, hidden), "self_attn.q_norm": (dim,), "self_attn.k_norm": (dim,)}
        layer |= {
            f"linear_attn.in_proj_{name}": (rows, hidden)
            for name, rows in {"qkv": channels, "z": values, "a": heads, "b": heads}.items()
        }
        layer |= {
            "linear_attn.conv1d": (channels, 1, 4),
            "linear_attn.norm": (128,),
            "linear_attn.out_proj": (hidden, values),
        }
        vectors = {"linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,)}
    mlps = [("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")]
    if experts:
        layer["block_sparse_moe.gate"] = (experts, hidden)
        prefixes = [f"block_sparse_moe.experts.{expert}" for expert in range(experts)]
        mlps = [(f"{prefix}.w1", f"{prefix}.w3", f"{prefix}.w2") for prefix in prefixes]
    for gate, up, down in mlps:
        layer |= {gate: (inner, hidden), up: (inner, hidden), down: (hidden, inner)}

    yield {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    yield {"lm_head.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        tensors = {f"{name}.weight": shape for name, shape in layer.items()} | vectors
        yield {f"model.layers.{index}.{name}": shape for name, shape in tensors.items()}


def _tower(config: dict[str, Any], text_width: int) -> Shapes:
    hidden, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    layer: Shapes = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
    layer |= {
        "layer_norm1": (hidden,),
        "layer_norm2": (hidden,),
        "mlp.fc1": (inner, hidden),
        "mlp.fc2": (hidden, inner),
    }
    biased: Shapes = {"embeddings.patch_embedding": (hidden, 3, patch, patch), "post_layernorm": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        biased |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {
        **{f"model.vision_model.{name}.weight": shape for name, shape in biased.items()},
        **{f"model.vision_model.{name}.bias": shape[:1] for name, shape in biased.items()},
        "model.vision_model.embeddings.position_embedding.weight": ((config["image_size"] // patch) ** 2, hidden),
        "model.connector.modality_projection.proj.weight": (text_width, 4 * hidden),
    }


def _write_weights(folder: Path, files: Iterable[Shapes], device: str) -> None:
    folder.mkdir(exist_ok=True)
    generator = torch.Generator(device).manual_seed(0)
    homes: dict[str, str] = {}
    for index, shapes in enumerate(files):
        file = f"model-{index:05}.safetensors"
        save_file({name: _random(shape, generator) for name, shape in shapes.items()}, folder / file, {"format": "pt"})
        homes |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def _random(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    values = torch.randn(shape, generator=generator, device=generator.device, dtype=torch.bfloat16)
    return (values.mul_(values[0].numel() ** -0.5) if len(shape) in (2, 4) else values.mul_(0.1).add_(1)).cpu()


def _write_tokenizer(folder: Path, vocab_size: int, specials: Sequence[str] = ()) -> None:
    pieces = [*vocabulary(vocab_size - len(specials)), *specials]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(["<eos>", *specials])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>"}))
