"""Rows of a GGUF's blocks. Most types are served as they are. The others are written again in the nearest of those."""

import math

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.blocks import BlockType, split_blocks
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.block_types import BLOCK_TYPES

LARGEST_MXFP4_SCALE = 252  # beyond it, the largest level overflows float32


def is_block_type(dtype_name: str) -> bool:
    return dtype_name in BLOCK_TYPES and BLOCK_TYPES[dtype_name].num_weights > 1


def is_native(dtype_name: str) -> bool:
    return dtype_name in BlockType.__members__


def served_type(dtype_name: str) -> BlockType:
    """Q6_K is the smallest type with a scale for each 16 weights, which most of the others have."""
    if is_native(dtype_name):
        return BlockType[dtype_name]
    return BlockType.Q8_0 if BLOCK_TYPES[dtype_name].num_weights % BlockType.Q6_K.form.size else BlockType.Q6_K


def require_readable(dtype_name: str) -> None:
    try:
        dequantize(torch.zeros(1, BLOCK_TYPES[dtype_name].num_bytes, dtype=torch.uint8), dtype_name)
    except (NotImplementedError, KeyError):
        raise StartupError(
            f"the file has tensors of the type {dtype_name}, which is not supported; choose one such as Q4_K_M or Q8_0"
        ) from None


def dequantize(rows: Tensor, dtype_name: str) -> Tensor:
    """From uint8 [rows, the bytes of a row] to float32."""
    if is_native(dtype_name):
        return split_blocks(rows, BlockType[dtype_name]).weights()
    import gguf  # which takes 0.4 s

    with np.errstate(invalid="ignore", over="ignore"):  # the caller refuses what is not finite
        return torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[dtype_name])).float()


def scale_peaks(rows: Tensor, type: BlockType) -> Tensor:
    """The largest of each row's scales, which is in proportion to its weights. It is not finite if they are not."""
    blocks = rows.numpy().reshape(len(rows), -1, type.form.bytes)
    if type == BlockType.MXFP4:
        exponents = torch.from_numpy(blocks[..., 0].max(1)).int()
        return (exponents << 23).view(torch.float32).where(exponents <= LARGEST_MXFP4_SCALE, math.inf)
    halves = blocks.view(np.int16)
    places = [-1] if type == BlockType.Q6_K else range(1 + type.form.offsets)
    scales, *offsets = (torch.from_numpy((halves[..., at] & 0x7FFF).max(1)).view(torch.float16) for at in places)
    return scales.float().where(offsets[0].isfinite(), math.nan) if offsets else scales.float()


def widen_q3_k(rows: Tensor) -> Tensor:
    """To Q6_K, which holds the same values."""
    blocks = rows.numpy().reshape(-1, BLOCK_TYPES["Q3_K"].num_bytes)

    def bits(start: int, stop: int, width: int, run: int) -> np.ndarray:
        shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
        return (blocks[:, start:stop].reshape(len(blocks), -1, 1, run) >> shifts & (1 << width) - 1).reshape(
            len(blocks), -1
        )

    levels = (bits(32, 96, 2, 32) | bits(0, 32, 1, 32) << 2) - 4
    factors = (bits(96, 104, 4, 8) | bits(104, 108, 2, 4) << 4) - 32
    return _q6_k(levels, factors, blocks[:, 108:]).view(len(rows), -1)


def requantize(weights: Tensor, type: BlockType) -> Tensor:
    """From float32 [rows, in] to Q6_K or Q8_0, to nearest. Every CPU rounds it alike."""
    form = type.form
    groups = weights.numpy().reshape(-1, form.size // form.group, form.group)
    least = np.abs(groups).max(2, keepdims=True) / np.float32(2 ** (form.bits - 1) - 1)  # the scale that clips nothing
    with np.errstate(over="ignore"):
        nearest = (least.max(1, keepdims=True) / np.float32(127 if form.two_level else 1)).astype(np.float16)
    scales = np.nextafter(nearest, np.float16(math.inf))
    factors = np.ceil(least / scales).clip(1, 127)
    levels = np.rint(groups / (factors * scales)).astype(np.int8).view(np.uint8).reshape(len(groups), -1)
    halves = scales[:, 0].view(np.uint8)
    if type == BlockType.Q8_0:
        return torch.from_numpy(np.hstack([halves, levels])).view(len(weights), -1)
    return _q6_k(levels, factors[..., 0].astype(np.uint8), halves).view(len(weights), -1)


def _q6_k(levels: np.ndarray, factors: np.ndarray, scales: np.ndarray) -> Tensor:
    """Each has a row of bytes for each block. The first two are in two's complement."""
    quarters = (levels + 32).reshape(len(levels), 2, 4, 32)
    low = quarters[:, :, :2] & 15 | quarters[:, :, 2:] << 4
    high = np.bitwise_or.reduce(quarters >> 4 << np.arange(0, 8, 2, dtype=np.uint8)[:, None], axis=2)
    return torch.from_numpy(np.hstack([each.reshape(len(levels), -1) for each in (low, high, factors, scales)]))
