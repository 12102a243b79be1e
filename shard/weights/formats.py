"""Which format each matrix is kept in, and quantizing to it at load."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lockstep.kernels.layouts import WeightFormat
from lockstep.shard.weights.published import Fp8Scheme

FP8 = torch.float8_e4m3fn
QUANTIZED = {"fp8": WeightFormat(FP8, scaled=True), "int8": WeightFormat(torch.int8, scaled=True)}
LARGEST = {FP8: 448.0, torch.int8: 127.0}


@dataclass(frozen=True)
class Formats:
    """What the flags and the checkpoint decide together."""

    dtype: torch.dtype  # of the matrices that are not quantized
    quantize: Literal["fp8", "int8"] | None  # applied at load
    published: Fp8Scheme | None  # already applied to the checkpoint

    @property
    def quantization(self) -> str | None:
        return "fp8" if self.published else self.quantize

    @property
    def plain(self) -> WeightFormat:
        return WeightFormat(self.dtype)

    @property
    def at_load(self) -> WeightFormat:
        """Of the head, and of each projection that was not published quantized."""
        return QUANTIZED[self.quantize] if self.quantize else self.plain

    def as_published(self, modules: Iterable[str]) -> WeightFormat | None:
        """The format that the checkpoint holds all these projections in, if it holds them quantized."""
        if not (self.published and all(map(self.published.covers, modules))):
            return None
        return WeightFormat(FP8, scaled=True, scale_block=self.published.block[1] if self.published.block else None)


def quantize_rows(rows: Tensor, out: Tensor, scales: Tensor) -> None:
    """Symmetric, to nearest, one scale per row. Overwrites the float32 `rows`. Every CPU rounds it alike."""
    peaks = torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True))
    torch.div(peaks, torch.full_like(peaks, LARGEST[out.dtype]), out=scales)
    scales.clamp_(min=torch.finfo(torch.float32).tiny)  # for a row of zeros
    rows.div_(scales)
    out.copy_(rows.round_() if out.dtype == torch.int8 else rows)
