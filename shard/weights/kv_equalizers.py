"""Finds the equalizers of `layouts.KvCache`, or of a latent cache, in a layer's weights.

A head's channels share one scale in the cache, so a huge one would drown the others, and a tiny one would be lost.
That is fair if it counts for as much in the answer. It is not where the weights that read a channel undo the size
of those that write it: queries for keys, and the output projection for values. Only so much is taken out, which
leaves alone a dead channel that an adapter may bring to life.

Sizes are exponents of peaks over whole rows and columns, so every rank and every CPU finds the same.
"""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from lockstep.shard.weights.modules import ModuleReader
from lockstep.shard.weights.sources import KvEqualizerSource, LatentEqualizerSource, MatrixSource, VectorSource

LEAST_DOUBLINGS = 4  # a channel this near its head's median still gets as many bits as float16 would give it
MOST_DOUBLINGS = 100


def find_kv_equalizers(modules: ModuleReader, source: KvEqualizerSource) -> Tensor:
    """[the rank's KV heads, 2, dim]"""

    def outputs(matrix: MatrixSource) -> Tensor:
        return _row_sizes(modules, matrix).view(-1, source.dim)

    def own(by_head: Tensor, count: int) -> Tensor:
        """The `count` rows that go with the rank's KV heads, or the one row that all heads share."""
        by_head, first = by_head.view(-1, source.dim), source.heads.start * count // len(source.heads)
        return by_head if len(by_head) == 1 else by_head[first : first + count]

    def rotated(matrix: MatrixSource, gains: VectorSource | None) -> Tensor:
        sizes = outputs(matrix)
        if gains:
            sizes *= own(modules.vector(gains).abs(), len(sizes))
        return _paired(sizes, source.rotary_dim, source.interleaved)

    def read() -> Tensor:
        queries = rotated(source.queries, source.query_gains)
        sizes = torch.stack([queries, own(_column_sizes(modules, source.output), len(queries))], dim=1)
        return sizes.unflatten(0, (len(source.heads), -1)).amax(1)

    return _equalizers(torch.stack([rotated(source.keys, source.key_gains), outputs(source.values)], dim=1), read)


def find_latent_equalizers(modules: ModuleReader, source: LatentEqualizerSource) -> Tensor:
    """[the channels of the part of the row that it names]"""
    written = _row_sizes(modules, source.writer)
    if source.gains:
        return _equalizers(written * modules.vector(source.gains).abs(), lambda: _column_sizes(modules, source.reader))

    def rotated(sizes: Tensor) -> Tensor:
        return _paired(sizes[..., -len(written) :], len(written), source.interleaved)

    def read() -> Tensor:
        return rotated(_row_sizes(modules, source.reader).view(source.num_heads, -1).amax(0))

    return _equalizers(rotated(written), read)


def _equalizers(written: Tensor, read: Callable[[], Tensor]) -> Tensor:
    """From each channel's size in the weights that write it and, only if those differ, in the ones that read it."""
    excess = _above_median(_exponents(written))
    excess[excess.abs() < LEAST_DOUBLINGS] = 0
    if excess.any():
        undone = _above_median(-_exponents(read()))
        excess = excess.clamp(undone.clamp(max=0), undone.clamp(min=0)).clamp(-MOST_DOUBLINGS, MOST_DOUBLINGS)
    return (127 - excess << 23).view(torch.float32)


def _row_sizes(modules: ModuleReader, matrix: MatrixSource) -> Tensor:
    return torch.cat([modules.row_sizes(matrix, part) for part in matrix.parts])


def _column_sizes(modules: ModuleReader, matrix: MatrixSource) -> Tensor:
    chunks = (chunk for part in matrix.parts for chunk in modules.float_rows(matrix, part))
    return reduce(torch.maximum, (chunk.abs_().amax(0) for chunk in chunks))


def _paired(sizes: Tensor, rotary_dim: int, interleaved: bool) -> Tensor:
    """Each channel gets the larger of its own size and that of the one that rope mixes it with."""
    partners = torch.arange(sizes.shape[-1])
    turned = partners[:rotary_dim]
    turned.copy_(turned ^ 1 if interleaved else turned.roll(rotary_dim // 2))
    return sizes.maximum(sizes[..., partners])


def _exponents(sizes: Tensor) -> Tensor:
    return sizes.view(torch.int32) >> 23


def _above_median(exponents: Tensor) -> Tensor:
    return exponents - exponents.median(dim=-1, keepdim=True).values
