"""Which format each matrix is kept in, and quantizing to it at load."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from lockstep.kernels.blocks import BlockType
from lockstep.kernels.layouts import Grouping, WeightFormat
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ModelSettings
from lockstep.shard.weights.blocks import is_native, require_readable, served_type
from lockstep.shard.weights.checkpoint import WIDE_DTYPES, unwrapped
from lockstep.shard.weights.detection import MatrixType, stored_schemes, stored_types
from lockstep.shard.weights.published import Scheme
from lockstep.shard.weights.sources import Rows

FP8 = torch.float8_e4m3fn
GPU_INT4 = WeightFormat(torch.uint8, scaled=True, groups=Grouping(32))
LARGEST = {FP8: 448.0, torch.int8: 127.0}


@dataclass(frozen=True)
class Formats:
    """What the flags and the checkpoint decide together."""

    dtype: torch.dtype  # of the matrices that are not quantized
    quantize: Literal["fp8", "int8", "int4"] | None  # applied at load
    published: Scheme | None  # already applied to the checkpoint
    integer: bool = field(default=False, compare=False)  # the arithmetic, which the fingerprint names on its own
    kv_equalizers: bool = field(default=False, compare=False)  # a CPU's KV cache has them
    stored: Mapping[str, Scheme | None] = field(default_factory=dict, compare=False, repr=False)  # by module
    narrows: bool = field(default=False, compare=False)  # float32 matrices too become 16-bit integers
    types: Mapping[str, MatrixType] = field(default_factory=dict, compare=False, repr=False)  # of a quantized GGUF
    own_floats: bool = field(default=False, compare=False)  # each of its other matrices keeps its type too
    _found: dict[Hashable, tuple[WeightFormat, bool]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    @property
    def quantization(self) -> str | None:
        if self.types:
            names = self.block_types
            return ", ".join(each if is_native(each) else f"{each} as {served_type(each).name}" for each in names)
        return " and ".join(self.published.kinds) if self.published else self.quantize

    @property
    def block_types(self) -> list[str]:
        return sorted({each.name for each in self.types.values() if each.blocks})

    @property
    def plain(self) -> WeightFormat:
        return WeightFormat(self.dtype)

    @property
    def exact(self) -> WeightFormat:
        """Of a router or a gate, which a GGUF has in float32."""
        return WeightFormat(torch.float32) if self.own_floats else self.plain

    @property
    def head(self) -> WeightFormat:
        """Never under 8 bits, which would cost more accuracy here than in all the layers."""
        if self.integer and (self.quantize or self.narrows or self.dtype != torch.float32):
            return WeightFormat(self.dtype, codes=torch.int8 if self.quantize else torch.int16)
        return WeightFormat(FP8 if self.quantize == "fp8" else torch.int8, scaled=True) if self.quantize else self.plain

    def of_heads(self, activation_dtype: torch.dtype) -> WeightFormat:
        """Of a `HeadsSource`: like the model's head. But a quantized checkpoint's are not rounded coarsely again."""
        if not self.published:
            return self.head
        if self.integer:
            return WeightFormat(torch.float32, codes=torch.int16)
        return WeightFormat(torch.float16) if activation_dtype == torch.float32 != self.dtype else self.plain

    def is_packed(self, module: str) -> bool:
        """Whether the checkpoint has it in 4 bits. Of experts, whether it may."""
        if "{expert}" in module and self.published:
            return any(each.has_groups for each in (self.published, *self.published.others))
        return bool((scheme := self.stored.get(unwrapped(module))) and scheme.has_groups)

    def own_format(self, names: Iterable[str]) -> WeightFormat | None:
        """That of a module in a quantized GGUF, under the first of these names, unless it takes `dtype`."""
        found = next((self.types[name] for name in map(unwrapped, names) if name in self.types), None)
        if found and self.own_floats and (dtype := WIDE_DTYPES.get(found.name)):
            return WeightFormat(dtype, codes=None if dtype == torch.float32 else torch.int16)
        return found.blocks if found else None

    def of_projection(self, parts: Sequence[Rows], experts: int, width: int) -> tuple[WeightFormat, bool]:
        """Of the one matrix that these parts make, and whether the checkpoint holds them all in it.

        It is remembered, since every rank's blueprint asks, and a model may have tens of thousands of experts' modules.
        """
        patterns = tuple(tuple(each.module for each in part.choices) for part in parts)
        if (key := (patterns, experts, width, sensitive := any(part.sensitive for part in parts))) not in self._found:
            modules = ([each.of_expert(i) for each in part.choices] for i in range(experts) for part in parts)
            self._found[key] = self._of_modules(modules, width, sensitive)
        return self._found[key]

    def _of_modules(self, modules: Iterable[Sequence[str]], width: int, sensitive: bool) -> tuple[WeightFormat, bool]:
        """Each comes with all the names that it may have."""
        if self.types:
            own, *others = {self.own_format(names) for names in modules}
            return (own, bool(own.blocks)) if own and not others else (self.head, False)
        schemes = {names[0]: self._scheme_of(names) for names in modules}
        (module, scheme), *_ = schemes.items()
        if not scheme or any(other is not scheme for other in schemes.values()):
            if self.quantize != "int4" or width % 32:
                return self.head, False
            return rounded_blocks(sensitive) if self.integer else GPU_INT4, False
        if self.integer and scheme.kind == "int8":
            return WeightFormat(torch.float32, codes=torch.int8), False
        return scheme.format(module, width), True

    def _scheme_of(self, names: Sequence[str]) -> Scheme | None:
        if not self.published:
            return None
        found = next((name for name in map(unwrapped, names) if name in self.stored), None)
        return self.stored[found] if found else self.published.find(names[0])


def rounded_blocks(sensitive: bool) -> WeightFormat:
    """A CPU's int4. Queries, keys and values are a sixth of the weights, and in 4 bits would cause 40% of the error."""
    return WeightFormat.of_blocks(BlockType.Q5_0 if sensitive else BlockType.IQ4_NL)


def choose_formats(
    settings: ModelSettings, dtype: torch.dtype, published: Scheme | None, on_cpu: bool, pools: bool = False
) -> Formats:
    """Embedders and classifiers are published in float32, which for them means float arithmetic only as a flag."""
    if types := stored_types(Path(settings.path)):
        return _block_formats(settings, dtype, types, on_cpu)
    if published and settings.quantize not in (None, *(["fp8"] if published.kinds == ["fp8"] else [])):
        raise StartupError(
            f"the checkpoint is already quantized to {' and '.join(published.kinds)}; leave out --quantize"
        )
    kinds = set(published.kinds if published else [settings.quantize or "float"])
    four_bits = bool(kinds - {"float", "fp8", "int8"})
    narrows = pools and settings.dtype != "float32"
    possible = on_cpu and (four_bits or "int8" in kinds or (kinds == {"float"} and (narrows or dtype != torch.float32)))
    if settings.arithmetic == "integer" and not possible:
        what = "a GPU" if not on_cpu else "fp8 weights" if "fp8" in kinds else "--dtype float32"
        raise StartupError(f"there is no integer arithmetic for {what}; leave out --arithmetic")
    if settings.arithmetic == "float" and on_cpu and four_bits:
        raise StartupError("a CPU multiplies 4-bit weights only in integers; leave out --arithmetic")
    stored = stored_schemes(Path(settings.path), published) if published else {}
    integer = possible and settings.arithmetic != "float"
    return Formats(dtype, settings.quantize, published, integer, on_cpu, stored, narrows)


def _block_formats(settings: ModelSettings, dtype: torch.dtype, types: dict[str, MatrixType], on_cpu: bool) -> Formats:
    formats = Formats(dtype, None, None, on_cpu, on_cpu, types=types, own_floats=on_cpu and not settings.dtype)
    for name in formats.block_types:
        require_readable(name)
    if settings.quantize:
        raise StartupError(f"the file is already quantized to {formats.quantization}; leave out --quantize")
    if settings.arithmetic == ("float" if on_cpu else "integer"):
        how = "a CPU multiplies GGUF's blocks only in integers" if on_cpu else "a GPU has no integer arithmetic"
        raise StartupError(f"{how}; leave out --arithmetic")
    return formats


def quantize_rows(rows: Tensor, out: Tensor, scales: Tensor) -> None:
    """Symmetric, to nearest, one scale per row. Overwrites the float32 `rows`. Every CPU rounds it alike."""
    peaks = torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True))
    torch.div(peaks, torch.full_like(peaks, LARGEST[out.dtype]), out=scales)
    scales.clamp_(min=torch.finfo(torch.float32).tiny)  # for a row of zeros
    rows.div_(scales)
    out.copy_(rows.round_() if out.dtype == torch.int8 else rows)


def quantize_scales(scales: Tensor, group_scales: Tensor, row_scales: Tensor) -> None:
    """Writes float32 scales as float16 ones times a power of two for each row. 16-bit and 8-bit ones stay exact."""
    peaks = scales.abs().amax(dim=1, keepdim=True).clamp(min=2.0**-100)
    row_scales.copy_(((peaks.view(torch.int32) >> 23) - 8 << 23).view(torch.float32))
    group_scales.copy_(scales / row_scales)
