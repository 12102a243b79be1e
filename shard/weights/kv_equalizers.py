"""Finds the equalizers of `layouts.KvCache` in a layer's weights.

A head's channels share one scale in the cache, so a huge one would drown the others, and a tiny one would be lost.
That is fair if it counts for as much in the answer. It is not where the weights that read a channel undo the size
of those that write it: queries for keys, and the output projection for values. Only so much is taken out, which
leaves alone a dead channel that an adapter may bring to life.

Sizes are exponents of peaks over whole rows and columns, so every rank and every CPU finds the same.
"""

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from lockstep.shard.weights.modules import ModuleReader
from lockstep.shard.weights.sources import KvEqualizerSource, MatrixSource, VectorSource

LEAST_DOUBLINGS = 4  # a channel this near its head's median still gets as many bits as float16 would give it
MOST_DOUBLINGS = 100


def find_kv_equalizers(modules: ModuleReader, source: KvEqualizerSource) -> Tensor:
    """[the rank's KV heads, 2, dim]"""

    def chunks(matrix: MatrixSource) -> Iterator[Tensor]:
        return (chunk.abs_() for part in matrix.parts for chunk in modules.float_rows(matrix, part))

    def outputs(matrix: MatrixSource) -> Tensor:
        return torch.cat([modules.row_sizes(matrix, part) for part in matrix.parts]).view(-1, source.dim)

    def own(by_head: Tensor, count: int) -> Tensor:
        """The `count` rows that go with the rank's KV heads, or the one row that all heads share."""
        by_head, first = by_head.view(-1, source.dim), source.heads.start * count // len(source.heads)
        return by_head if len(by_head) == 1 else by_head[first : first + count]

    def rotated(matrix: MatrixSource, gains: VectorSource | None) -> Tensor:
        sizes = outputs(matrix)
        if gains:
            sizes *= own(modules.vector(gains).abs(), len(sizes))
        return sizes.maximum(sizes[:, _partners(source)])

    written = torch.stack([rotated(source.keys, source.key_gains), outputs(source.values)], dim=1)
    excess = _above_median(_exponents(written))
    excess[excess.abs() < LEAST_DOUBLINGS] = 0
    if excess.any():
        queries = rotated(source.queries, source.query_gains)
        attended = reduce(torch.maximum, (chunk.amax(0) for chunk in chunks(source.output)))
        read = torch.stack([queries, own(attended, len(queries))], dim=1)
        undone = _above_median(-_exponents(read.unflatten(0, (len(written), -1)).amax(1)))
        excess = excess.clamp(undone.clamp(max=0), undone.clamp(min=0)).clamp(-MOST_DOUBLINGS, MOST_DOUBLINGS)
    return (127 - excess << 23).view(torch.float32)


def _partners(source: KvEqualizerSource) -> Tensor:
    """The channel that rope mixes each one with, or else itself."""
    channels = torch.arange(source.dim)
    turned = channels[: source.rotary_dim]
    turned.copy_(turned ^ 1 if source.interleaved else turned.roll(source.rotary_dim // 2))
    return channels


def _exponents(sizes: Tensor) -> Tensor:
    return sizes.view(torch.int32) >> 23


def _above_median(exponents: Tensor) -> Tensor:
    return exponents - exponents.median(dim=-1, keepdim=True).values
