"""Checkpoints that were published quantized: what their `quantization_config` says."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal

import torch

from lockstep.kernels.layouts import Grouping, WeightFormat
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source import open_source
from lockstep.proto.source.fields import Fields
from lockstep.proto.source.names import MODELOPT_CONFIG

IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
EVERY_MODULE = ("",)
HEAD = r"(.*\.)?(lm_head|embed_out)$"

Kind = Literal["fp8", "int8", "awq", "gptq", "gptq_v2", "w4a16", "mxfp4", "nvfp4"]
BYTE_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
FP4_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}


@dataclass(frozen=True)
class Scheme:
    """How some of a checkpoint's projections are quantized. Its scales for activations and KV are ignored."""

    block: tuple[int, int] | None  # the rows and columns of 8-bit codes that share a scale; None: a row or the tensor
    targets: tuple[str, ...]  # regular expressions, matched at the start of a module's name
    ignored: tuple[str, ...]
    kind: Kind = "fp8"
    group_size: int | None = None  # of 4-bit integers; None: a whole row
    reordered: bool = False  # a tensor says which group each input is in
    others: tuple["Scheme", ...] = ()  # for the modules that this one leaves
    only: tuple[str, ...] = field(default=EVERY_MODULE, compare=False)  # modules outside these are ignored too

    @property
    def has_groups(self) -> bool:
        return self.kind not in BYTE_DTYPES

    @property
    def kinds(self) -> list[str]:
        return sorted({each.kind for each in (self, *self.others)})

    def names(self, module: str) -> bool:
        return _any_match(self.targets, module)

    def find(self, module: str) -> "Scheme | None":
        """As the config's lists have it. Where the weights are at hand, `detection.py` knows better."""
        found = (each for each in (self, *self.others) if each.names(module))
        return next(found, None) if _any_match(self.only, module) and not _any_match(self.ignored, module) else None

    def format(self, module: str, width: int) -> WeightFormat:
        if not self.has_groups:
            return WeightFormat(BYTE_DTYPES[self.kind], scaled=True, scale_block=self.block[1] if self.block else None)
        if width % 16:
            raise StartupError(
                f"{module} has {width} inputs, and 4-bit weights need a multiple of 16; choose another model"
            )
        size = FP4_GROUP_SIZES.get(self.kind) or self.group_size or width
        return WeightFormat(
            torch.uint8, scaled=True, groups=Grouping(size, self.kind in FP4_GROUP_SIZES, self.reordered)
        )


def find_scheme(config: Fields, folder: Path) -> Scheme | None:
    """From a `quantization_config`, or else from the file in which ModelOpt's older releases keep theirs."""
    if not config.values and (apart := open_source(folder).quantization_config()):
        config = Fields(apart, f"{MODELOPT_CONFIG}: ").child("quantization")
        if not config.has("quant_algo"):
            return None  # it quantizes only the KV cache
    if not config.values:
        return None
    implied = "modelopt" if config.has("quant_algo") else "bitsandbytes" if "load_in_4bit" in config.values else None
    method = config.text("quant_method", implied)
    if method not in _READERS:
        raise _refusal(method)
    first, *others = _READERS[method](config)
    ignored = tuple(_pattern(config, key, entry) for key in IGNORE_KEYS for entry in config.items(key, str))
    return replace(first, ignored=ignored + first.ignored, others=tuple(others))


def _read_fp8(config: Fields) -> list[Scheme]:
    return [Scheme(_read_block(config, "weight_block_size"), EVERY_MODULE, ())]


def _read_modelopt(config: Fields) -> list[Scheme]:
    kinds: dict[str, Kind] = {"FP8": "fp8", "NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4"}
    layers, targets = config.child("quantized_layers"), {config.text("quant_algo", "unknown"): list(EVERY_MODULE)}
    if "MIXED_PRECISION" in targets and layers.values:
        targets = {}
        for name in layers.values:
            targets.setdefault(layers.child(name).text("quant_algo"), []).append(
                _pattern(config, "quantized_layers", name)
            )
    if unknown := targets.keys() - kinds.keys():
        raise _refusal(f"modelopt {min(unknown)}")
    block = _read_block(config, "weight_block_size")
    return [Scheme(block, tuple(patterns), (), kinds[name]) for name, patterns in targets.items()]


def _read_awq(config: Fields) -> list[Scheme]:
    if (version := config.text("version", "gemm").lower()) != "gemm":
        raise _refusal(f"awq {version}")
    return [_packed_integers(config, "awq")]


def _read_gptq(config: Fields) -> list[Scheme]:
    layout = config.text("checkpoint_format", config.text("format", "gptq"))
    if layout not in ("gptq", "gptq_v2") or config.flag("is_marlin_format"):
        raise _refusal(f"gptq in the {'marlin' if layout == 'gptq' else layout} layout")
    kind: Kind = "gptq" if layout == "gptq" else "gptq_v2"

    def read(settings: Fields) -> Scheme:
        return replace(_packed_integers(settings, kind), reordered=settings.flag("desc_act"))

    dynamic = config.child("dynamic")
    patterns = {key: _pattern(config, "dynamic", re.sub(r"^([-+]:)?", "re:", key)) for key in dynamic.values}
    exceptions = {pattern: None if key.startswith("-:") else dynamic.child(key) for key, pattern in patterns.items()}
    first, *others = _with_exceptions(config, exceptions, read)
    key = "modules_in_block_to_quantize"
    only = tuple(_pattern(config, key, str(name)) for names in config.items(key, list) for name in names)
    return [replace(first, only=only or EVERY_MODULE), *others]


def _read_auto_round(config: Fields) -> list[Scheme]:
    layout, extra = config.text("packing_format", "auto_round:auto_gptq"), config.child("extra_config")
    kind: Kind = "awq" if "awq" in layout else "gptq" if "auto_gptq" in layout else "gptq_v2"

    def read(settings: Fields) -> Scheme:
        if settings.text("data_type", "int") != "int":
            raise _refusal("auto-round with floats")
        return _packed_integers(settings, kind)

    entries = {_pattern(config, "extra_config", f"re:{name}$"): extra.child(name) for name in extra.values}
    exceptions = {pattern: entry if entry.integer("bits", 4) < 16 else None for pattern, entry in entries.items()}
    return _with_exceptions(config, exceptions, read)


def _with_exceptions(
    config: Fields, exceptions: dict[str, Fields | None], read: Callable[[Fields], Scheme]
) -> list[Scheme]:
    """Each pattern has the settings that differ for its modules, or None if they are not quantized."""
    usual, targets = read(config), dict[Scheme, list[str]]()
    for pattern, entry in exceptions.items():
        if entry and (scheme := read(Fields({**config.values, **entry.values}, "quantization_config."))) != usual:
            targets.setdefault(scheme, []).append(pattern)
    first, *others = (*(replace(scheme, targets=tuple(patterns)) for scheme, patterns in targets.items()), usual)
    left_out = tuple(pattern for pattern, entry in exceptions.items() if entry is None)
    return [replace(first, ignored=usual.ignored + left_out), *others]


def _packed_integers(config: Fields, kind: Kind) -> Scheme:
    if (bits := config.integer("bits", 4)) != 4:
        raise _refusal(f"{config.text('quant_method')} at {bits} bits")
    return Scheme(None, EVERY_MODULE, () if config.flag("lm_head") else (HEAD,), kind, _read_group_size(config, 128))


def _read_compressed_tensors(config: Fields) -> list[Scheme]:
    if (sparsity := config.child("sparsity_config").text("format", "dense")) != "dense":
        raise _refusal(f"compressed-tensors {sparsity}")
    if config.child("transform_config").values:
        raise _refusal("compressed-tensors with transforms")
    groups, targets = config.child("config_groups"), dict[Scheme, list[str]]()
    for group in map(groups.child, groups.values):
        if group.child("weights").values:
            scheme = _read_compressed_weights(group.child("weights"), group.text("format", config.text("format", "")))
            names = group.items("targets", str)
            targets.setdefault(scheme, []).extend(
                "" if name == "Linear" else _pattern(group, "targets", name) for name in names
            )
    # The checkpoint's scales show which of its fp8 modules have blocks.
    blocks = {scheme.block for scheme in targets} - {None}
    if len(blocks) > 1:
        raise _refusal("compressed-tensors with several block sizes")
    fp8 = tuple(pattern for scheme, patterns in targets.items() if scheme.kind == "fp8" for pattern in patterns)
    others = [replace(scheme, targets=tuple(patterns)) for scheme, patterns in targets.items() if scheme.kind != "fp8"]
    schemes = [Scheme(next(iter(blocks), None), fp8, ()), *others] if fp8 or not others else others
    return sorted(schemes, key=lambda scheme: "" in scheme.targets)  # a module's name outranks its class


def _read_compressed_weights(weights: Fields, layout: str) -> Scheme:
    kind = f"{weights.text('type', 'int')}{weights.integer('num_bits', 8)}"
    strategy, symmetric = weights.text("strategy", "tensor"), weights.flag("symmetric", True)
    match kind, strategy:
        case "float8", "tensor" | "channel" | "block" if symmetric:
            return Scheme(_read_block(weights, "block_structure") if strategy == "block" else None, (), ())
        case "int8", "tensor" | "channel" if symmetric and layout != "pack-quantized":
            return Scheme(None, (), (), "int8")
        case "int4", "group" | "channel" if layout in ("", "pack-quantized"):
            reordered = weights.values.get("actorder") in (True, "group", "dynamic")
            return Scheme(None, (), (), "w4a16", _read_group_size(weights, -1), reordered)
        case "float4", "group" | "tensor_group":
            return Scheme(None, (), (), "mxfp4" if strategy == "group" else "nvfp4")
    raise _refusal(f"compressed-tensors {kind} by {strategy}" + f" ({layout})" * bool(layout))


_READERS = {
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "modelopt": _read_modelopt,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "auto-round": _read_auto_round,
    "compressed-tensors": _read_compressed_tensors,
    "mxfp4": lambda config: [Scheme(None, (r".*\.experts\.",), (), "mxfp4")],
}


def _read_group_size(config: Fields, default: int) -> int | None:
    size = config.integer("group_size", default, minimum=-1)
    if size != -1 and (size % 16 or not size):
        raise config.invalid("group_size", "a multiple of 16, or -1 for whole rows")
    return size if size > 0 else None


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


def _any_match(patterns: tuple[str, ...], module: str) -> bool:
    """A multimodal checkpoint's patterns name the module inside its language model."""
    names = {module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)}
    return any(_compiled(pattern).match(name) for pattern in patterns for name in names)


_compiled = cache(re.compile)  # a config may list more modules than `re` keeps patterns


def _refusal(scheme: str) -> StartupError:
    return StartupError(
        f"the checkpoint is quantized with {scheme}, which is not supported yet; choose one in fp8, W8A8, AWQ, GPTQ, "
        "W4A16, MXFP4 or NVFP4, or an unquantized one with --quantize"
    )
