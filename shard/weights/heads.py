"""Reads a module as a matrix for each head: see `HeadsSource`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lockstep.shard.weights.kv_equalizers import find_latent_equalizers
from lockstep.shard.weights.modules import CHUNK_VALUES, ModuleReader, working_bytes
from lockstep.shard.weights.sources import HeadsSource, MatrixSource, Rows


def holding_bytes(source: HeadsSource) -> int:
    """The most that a `HeadReader` takes."""
    read = source.whole, *(source.equalizers.matrices if source.equalizers else ())
    return 4 * source.whole.height * source.whole.stored_width + max(map(working_bytes, read))


class HeadReader:
    """It dequantizes the rank's heads once, since a module in 4 bits can only be read whole."""

    def __init__(self, modules: ModuleReader, source: HeadsSource) -> None:
        whole, done = source.whole, 0
        rows = torch.empty(whole.height, whole.stored_width)
        for chunk in modules.float_rows(whole, whole.parts[0]):
            rows[done : (done := done + len(chunk))] = chunk
        if source.equalizers:
            rows /= find_latent_equalizers(modules, source.equalizers)
        heads = rows.unflatten(0, (source.num_experts, -1))[:, source.cut.start : source.cut.stop]
        self._heads = heads.mT if source.turned else heads

    def find(self, matrix: MatrixSource, part: Rows, expert: int) -> tuple[Rows, None]:
        return part, None

    def float_rows(self, matrix: MatrixSource, part: Rows, expert: int = 0) -> Iterator[Tensor]:
        chunks = self._heads[expert, part.rows].split(max(CHUNK_VALUES // matrix.stored_width, 1))
        return (chunk.clone(memory_format=torch.contiguous_format) for chunk in chunks)
