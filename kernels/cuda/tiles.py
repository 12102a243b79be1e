"""The few tile shapes that get compiled, and which serves a step. A table decides, never a timing at run time."""

from functools import cache
from typing import NamedTuple

import torch

from lockstep.kernels.cuda.sizes import ceil_div, power_of_two


class MatmulTile(NamedTuple):
    rows: int  # of activations
    columns: int  # rows of the weight
    depth: int  # inputs in each stage of the pipeline
    warps: int
    stages: int
    resident: int  # programs on a multiprocessor
    cost: int  # the time of one tile, beside the others of its table
    flatten: bool = False  # whether the next tile's loads overlap this one's stores
    alone: int = 0  # the time of a tile that has its multiprocessor to itself, if that is more


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    dim: int
    warps: int
    stages: int


class LatentTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    transposed: bool = False  # the keys, and not the rows, are the side of a dot that must be 64 for a wgmma
    resident: int = 1


MatmulTiles = tuple[MatmulTile, ...]

# For GPUs with 227 KiB of shared memory, timed on an H100. Few rows are bound by memory, and many by the tensor cores.
_DEEP = (
    MatmulTile(16, 64, 128, warps=4, stages=5, resident=2, cost=40, alone=42),
    MatmulTile(16, 64, 256, warps=4, stages=4, resident=1, cost=41),
    MatmulTile(32, 64, 128, warps=4, stages=8, resident=1, cost=43),
    MatmulTile(64, 64, 128, warps=4, stages=6, resident=1, cost=45),
    MatmulTile(128, 64, 128, warps=4, stages=4, resident=1, cost=57),
    MatmulTile(128, 128, 64, warps=8, stages=6, resident=1, cost=80),
    MatmulTile(256, 128, 64, warps=8, stages=4, resident=1, cost=146, flatten=True),
)
# A program waits for each of its dots, so two share a multiprocessor: one dequantizes while the other multiplies.
_DEEP_QUANTIZED = (
    MatmulTile(16, 64, 256, warps=4, stages=4, resident=2, cost=11, alone=15),
    MatmulTile(32, 64, 256, warps=4, stages=3, resident=2, cost=11, alone=15),
    MatmulTile(64, 64, 128, warps=4, stages=4, resident=2, cost=12, alone=19),
    MatmulTile(128, 64, 64, warps=4, stages=4, resident=2, cost=19, alone=31),
    MatmulTile(128, 128, 64, warps=4, stages=4, resident=2, cost=28, alone=47),
)
# These fit in 99 KiB.
_SHALLOW = (
    MatmulTile(16, 64, 128, warps=4, stages=4, resident=2, cost=2),
    MatmulTile(64, 64, 128, warps=4, stages=3, resident=1, cost=3),
    MatmulTile(128, 128, 64, warps=8, stages=4, resident=1, cost=8),
)
_SHALLOW_QUANTIZED = (*_SHALLOW[:2], MatmulTile(128, 128, 128, warps=8, stages=2, resident=1, cost=8))
# For float32, and for scales that few inputs share: both take far more shared memory for each stage.
_PLAIN = (MatmulTile(16, 64, 64, warps=4, stages=2, resident=2, cost=1),)


def has_deep_memory(capability: tuple[int, int]) -> bool:
    """Data-centre GPUs from Hopper on. They also have a tensor memory accelerator that is worth using."""
    return capability[0] in (9, 10)


def matmul_tiles(capability: tuple[int, int], dtype: torch.dtype, stored: torch.dtype, group_size: int) -> MatmulTiles:
    if torch.float32 in (dtype, stored) or group_size % 16:
        return _PLAIN
    if has_deep_memory(capability):
        return _DEEP_QUANTIZED if stored.itemsize == 1 else _DEEP
    return _SHALLOW_QUANTIZED if stored.itemsize == 1 else _SHALLOW


@cache
def fastest_tile(tiles: MatmulTiles, rows: int, columns: int, experts: int, multiprocessors: int) -> MatmulTile:
    """The one whose last wave ends first, of those that the rows at least half fill."""
    busy = min(experts, rows)
    each = ceil_div(rows, busy)

    def time(tile: MatmulTile) -> int:
        waves = ceil_div(busy * ceil_div(each, tile.rows) * ceil_div(columns, tile.columns), multiprocessors)
        return max(tile.cost * waves, tile.alone)

    return min((tile for tile in tiles if tile.rows < 2 * each or tile.rows == tiles[0].rows), key=time)


def attention_tile(dtype: torch.dtype, cache_dtype: torch.dtype, dim: int) -> AttentionTile:
    """It follows the model alone: `tl.sum` adds in an order that follows the tile and the warps."""
    dim = max(16, power_of_two(dim))
    if dim > 256:
        return AttentionTile(rows=16, keys=16, dim=dim, warps=8, stages=1)
    if torch.float32 in (dtype, cache_dtype):
        return AttentionTile(rows=32, keys=16, dim=dim, warps=8, stages=1)
    if dim > 128:
        return AttentionTile(rows=32, keys=32, dim=dim, warps=4, stages=2)
    return AttentionTile(rows=64, keys=64, dim=dim, warps=4, stages=3)


def latent_tile(capability: tuple[int, int], dtype: torch.dtype, cache_dtype: torch.dtype) -> LatentTile:
    """It follows the GPU and the types alone. All but Hopper's fit in 99 KiB."""
    if torch.float32 in (dtype, cache_dtype):
        return LatentTile(rows=16, keys=16, warps=8, stages=1)
    if capability[0] != 9:
        return LatentTile(rows=16, keys=32, warps=4, stages=2)
    if cache_dtype.itemsize == 1:  # codes pass through registers
        return LatentTile(rows=64, keys=32, warps=8, stages=2)
    return LatentTile(rows=32, keys=64, warps=4, stages=2, transposed=True)
