"""Seeded random checkpoints of real shapes, written a layer at a time, with a tokenizer that needs no download."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import deepcopy
from itertools import chain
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
    _write_weights(folder, _files(config), device, _integers(config))
    _write_tokenizer(folder, config["vocab_size"])
    (folder / "config.json").write_text(json.dumps({**config, "eos_token_id": 0}))
    return folder


def write_idefics3(folder: Path, text: dict[str, Any], tower: dict[str, Any], device: str = "cpu") -> Path:
    """It cuts an image that is twice as wide as high into two tiles."""
    decoder = (
        {name.replace("model.", "model.text_model."): shape for name, shape in file.items()} for file in _files(text)
    )
    _write_weights(folder, [*decoder, _tower(tower, text["hidden_size"])], device, {})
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


def layer_weights(config: dict[str, Any]) -> int:
    """How many weights a dense model has between its embedding and its head."""
    shapes = [shape for file in _files(config) for name, shape in file.items() if not re.search("embed|lm_head", name)]
    return sum(map(math.prod, shapes))


def streamed_bytes(config: dict[str, Any]) -> int:
    """What a dense model reads for each token: every weight but the embedding."""
    return 2 * (layer_weights(config) + config["vocab_size"] * config["hidden_size"])


def vocabulary(size: int) -> list[str]:
    pieces = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    return pieces + [f"Ġw{index}" for index in range(len(pieces), size)]


def _files(config: dict[str, Any]) -> list[Shapes]:
    """The tensors that transformers would save, grouped by layer."""
    from transformers.core_model_loading import revert_weight_conversion

    model = _on_meta(config)
    files: dict[str, Shapes] = defaultdict(dict)
    for name, tensor in revert_weight_conversion(model, model.state_dict()).items():
        if tensor.is_floating_point() and not (name == "lm_head.weight" and config["tie_word_embeddings"]):
            files[re.split(r"(?<=\d)\.", name)[0]][name] = tuple(tensor.shape)
    return list(files.values())


def _integers(config: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Those that transformers derives from the config and saves, such as the constants of Qwen4's n-gram hash."""
    model = _on_meta(config)
    names = [name for name, tensor in model.state_dict().items() if not tensor.is_floating_point()]
    for owner in {name.rpartition(".")[0] for name in names}:
        model._init_weights(model.get_submodule(owner).to_empty(device="cpu", recurse=False))
    return {name: model.get_buffer(name) for name in names}


def _on_meta(config: dict[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(config)))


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


def _write_weights(folder: Path, files: Iterable[Shapes], device: str, fixed: dict[str, torch.Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    generator = torch.Generator(device).manual_seed(0)
    homes: dict[str, str] = {}
    drawn = ({name: _random(shape, generator) for name, shape in shapes.items()} for shapes in files)
    for index, tensors in enumerate(filter(None, chain([fixed], drawn))):
        file = f"model-{index:05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        homes |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def _random(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    values = torch.randn(shape, generator=generator, device=generator.device, dtype=torch.bfloat16)
    inputs = shape[-1] if len(shape) == 3 else math.prod(shape[1:])  # with three axes, it is a stack of matrices
    return (values.mul_(inputs**-0.5) if len(shape) > 1 else values.mul_(0.1).add_(1)).cpu()


def _write_tokenizer(folder: Path, vocab_size: int, specials: Sequence[str] = ()) -> None:
    pieces = [*vocabulary(vocab_size - len(specials)), *specials]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(["<eos>", *specials])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>"}))
