"""The few tile shapes that get compiled. There is no autotuning, and every shape fits sm_89's 99 KiB."""

from typing import NamedTuple

import torch

from lockstep.kernels.cuda.sizes import PANEL, power_of_two
from lockstep.kernels.layouts import Weight


class ProductTile(NamedTuple):
    most_rows: float  # of a step that it serves
    rows: int
    columns: int
    warps: int
    stages: int


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    dim: int
    warps: int
    stages: int


# Decoding is bound by memory: narrow tiles, many loads in flight. Prompts are bound by the tensor cores.
_HALF_TILES = (
    ProductTile(most_rows=16, rows=16, columns=64, warps=4, stages=8),
    ProductTile(most_rows=128, rows=64, columns=64, warps=4, stages=6),
    ProductTile(most_rows=float("inf"), rows=128, columns=128, warps=8, stages=4),
)
# For float32, and for scales that change within a panel: both take far more shared memory a stage.
_SHALLOW_TILES = (ProductTile(most_rows=float("inf"), rows=16, columns=64, warps=4, stages=2),)


def product_tiles(dtype: torch.dtype, weight: Weight) -> tuple[ProductTile, ...]:
    is_wide = torch.float32 in (dtype, weight.data.dtype) or (weight.scale_block or 0) % PANEL
    return _SHALLOW_TILES if is_wide else _HALF_TILES


def attention_tile(dtype: torch.dtype, cache_dtype: torch.dtype, dim: int) -> AttentionTile:
    """It follows the model alone: `tl.sum` adds in an order that follows the tile and the warps."""
    dim = max(16, power_of_two(dim))
    if torch.float32 in (dtype, cache_dtype):
        return AttentionTile(rows=32, keys=16, dim=dim, warps=8, stages=1)
    if dim > 128:
        return AttentionTile(rows=32, keys=32, dim=dim, warps=4, stages=2)
    return AttentionTile(rows=64, keys=64, dim=dim, warps=4, stages=5)
