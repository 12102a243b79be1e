"""Checkpoints that were published quantized: their `quantization_config`, and where they keep their scales."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_json
from lockstep.shard.config_fields import Fields
from lockstep.shard.weights.checkpoint import Checkpoint, Stored

SCALE_SUFFIXES = ("_scale", "_scale_inv")  # despite its name, the second multiplies too
MODELOPT_CONFIG = "hf_quant_config.json"
IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")


@dataclass(frozen=True)
class Fp8Scheme:
    """Which of a checkpoint's projections are fp8. Its scales for activations and KV are ignored."""

    block: tuple[int, int] | None  # rows and columns that share a scale; None: one scale a row or a tensor
    targets: tuple[str, ...]  # regular expressions, matched at the start of a module's name
    ignored: tuple[str, ...]

    def covers(self, module: str) -> bool:
        """A multimodal checkpoint's patterns name the module inside its language model."""
        names = {module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)}
        return _any_match(self.targets, names) and not _any_match(self.ignored, names)


def find_scheme(config: Fields, folder: Path) -> Fp8Scheme | None:
    """From a `quantization_config`, or else from the file in which ModelOpt's older releases keep theirs."""
    if not config.values and (folder / MODELOPT_CONFIG).exists():
        config = Fields(read_json(folder / MODELOPT_CONFIG), f"{MODELOPT_CONFIG}: ").child("quantization")
        if not config.has("quant_algo"):
            return None  # it quantizes only the KV cache
    return read_scheme(config)


def read_scheme(config: Fields) -> Fp8Scheme | None:
    """Read a `quantization_config`, or refuse it by name."""
    if not config.values:
        return None
    implied = "modelopt" if config.has("quant_algo") else "bitsandbytes" if "load_in_4bit" in config.values else None
    method = config.text("quant_method", implied)
    ignored = tuple(_pattern(config, key, entry) for key in IGNORE_KEYS for entry in config.items(key, str))
    if method == "compressed-tensors":
        block, targets = _read_compressed_tensors(config)
        return Fp8Scheme(block, targets, ignored)
    if method == "modelopt":
        method = f"modelopt {config.text('quant_algo', 'unknown')}"
    if method not in ("fp8", "fbgemm_fp8", "modelopt FP8"):
        raise _refusal(method)
    return Fp8Scheme(_read_block(config, "weight_block_size"), ("",), ignored)


def read_scales(checkpoint: Checkpoint, weight: Stored, block: tuple[int, int] | None, rows: range) -> Tensor:
    """The scales of some rows of an fp8 tensor: [rows, column blocks], or [rows, 1] if they do not vary along a row."""
    names = [weight.name + suffix for suffix in SCALE_SUFFIXES]
    stored = next((checkpoint.tensors[name] for name in names if name in checkpoint.tensors), None)
    if stored is None:
        raise StartupError(
            f"the tensor {weight.name} is fp8, but the checkpoint has neither {names[0]} nor {names[1]}; "
            "download it again, or choose another"
        )
    if stored.shape and stored.shape[0] > 1:
        stored = stored.of_expert(weight.expert)
    height, width = weight.shape
    scales = stored.read_floats()
    if block and stored.shape == (-(-height // block[0]), -(-width // block[1])):
        return scales[torch.arange(rows.start, rows.stop) // block[0]]
    if scales.numel() == 1:
        return scales.view(1, 1).expand(len(rows), 1)
    if stored.shape in ((height,), (height, 1)):
        return scales.view(height, 1)[rows.start : rows.stop]
    raise StartupError(
        f"the scales {stored.name} are shaped {list(stored.shape)}, which fits neither the whole, the rows nor the "
        f"blocks of a {height} x {width} weight; check the block size in the config's quantization_config"
    )


def _any_match(patterns: tuple[str, ...], names: set[str]) -> bool:
    return any(re.match(pattern, name) for pattern in patterns for name in names)


def _read_compressed_tensors(config: Fields) -> tuple[tuple[int, int] | None, tuple[str, ...]]:
    if (sparsity := config.child("sparsity_config").text("format", "dense")) != "dense":
        raise _refusal(f"compressed-tensors {sparsity}")
    if config.child("transform_config").values:
        raise _refusal("compressed-tensors with transforms")
    groups = config.child("config_groups")
    blocks, targets = set(), []
    for group in map(groups.child, groups.values):
        weights = group.child("weights")
        if not weights.values:
            continue
        kind, strategy = (
            f"{weights.text('type', 'int')}{weights.integer('num_bits', 8)}",
            weights.text("strategy", "tensor"),
        )
        if kind != "float8" or strategy not in ("tensor", "channel", "block") or not weights.flag("symmetric", True):
            raise _refusal(f"compressed-tensors {kind} by {strategy}")
        blocks.add(_read_block(weights, "block_structure") if strategy == "block" else None)
        names = group.items("targets", str)
        targets += ["" if name == "Linear" else _pattern(group, "targets", name) for name in names]
    if len(blocks - {None}) > 1:
        raise _refusal("compressed-tensors with several block sizes")
    return next(filter(None, blocks), None), tuple(targets)


def _read_block(config: Fields, key: str) -> tuple[int, int] | None:
    if not (block := config.items(key, int)):
        return None
    if len(block) != 2 or block[0] < 1 or block[1] < 1 or block[1] % 32:
        raise config.invalid(key, "the rows and the columns of a block, the columns a multiple of 32")
    return block[0], block[1]


def _pattern(config: Fields, key: str, entry: str) -> str:
    """An entry is a regular expression after `re:`, or else whole parts of a module's name, where `*` is a wildcard."""
    if not entry.startswith("re:"):
        return r"(.*\.)?" + ".*".join(map(re.escape, entry.rstrip(".").split("*"))) + r"(\.|$)"
    try:
        return re.compile(entry.removeprefix("re:")).pattern
    except re.error:
        raise config.invalid(key, "a list of names and valid regular expressions") from None


def _refusal(scheme: str) -> StartupError:
    return StartupError(
        f"the checkpoint is quantized with {scheme}, which is not supported yet; "
        "choose an fp8 checkpoint, or an unquantized one with --quantize fp8 or int8"
    )
