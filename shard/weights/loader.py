"""Streams weights from a checkpoint to a device, one at a time, through one staging buffer."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep.kernels.layouts import Matrix, Norm, Weight
from lockstep.kernels.ops import Ops
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.equalizers import find_equalizers, measuring_bytes
from lockstep.shard.weights.formats import quantize_rows, quantize_scales
from lockstep.shard.weights.heads import HeadReader, holding_bytes
from lockstep.shard.weights.kv_equalizers import find_kv_equalizers, find_latent_equalizers
from lockstep.shard.weights.mapped import MappedTable, find_table
from lockstep.shard.weights.modules import ModuleReader, working_bytes
from lockstep.shard.weights.published import Scheme
from lockstep.shard.weights.rounding import Rounder
from lockstep.shard.weights.sources import (
    BoundsSource,
    EqualizerSource,
    HeadsSource,
    KvEqualizerSource,
    LatentEqualizerSource,
    MatrixSource,
    NgramSource,
    NormSource,
    Rows,
    Source,
    VectorSource,
)
from lockstep.shard.weights.tying import stored_apart

Staged = dict[str, Tensor]  # rows of the tensors of `MatrixSource.host_layout`


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Weight
    bias: Tensor | None


Loaded = Tensor | Norm | Linear | MappedTable


def staging_bytes(sources: Sequence[Source]) -> int:
    """A loader's host memory."""
    matrices = [source for source in sources if isinstance(source, MatrixSource)]
    measured = (each for source in sources if isinstance(source, EqualizerSource) for each in source.matrices)
    working = [*map(working_bytes, (*matrices, *measured)), *map(measuring_bytes, matrices)]
    working += [holding_bytes(each) + measuring_bytes(each) for each in matrices if isinstance(each, HeadsSource)]
    return max(map(_host_bytes, matrices)) + max(working)


def _host_bytes(matrix: MatrixSource) -> int:
    return sum(_aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in matrix.host_layout().values())


def _aligned(size: int) -> int:
    return size + -size % 64


class Loader:
    def __init__(self, checkpoint: Checkpoint, sources: Sequence[Source], scheme: Scheme | None) -> None:
        self._checkpoint, self._modules = checkpoint, ModuleReader(checkpoint, scheme)
        self._rounder = Rounder(self._modules)
        matrices = [source for source in sources if isinstance(source, MatrixSource)]
        # Mapped memory goes back to the system when dropped. malloc may keep what it is given back.
        memory = mmap.mmap(-1, max(map(_host_bytes, matrices)), flags=mmap.MAP_PRIVATE)
        self._staging = torch.frombuffer(memory, dtype=torch.uint8)
        # A fault in the last tensor should not wait for all the others to load.
        for matrix in (each.whole if isinstance(each, HeadsSource) else each for each in matrices):
            for part, expert in matrix.pieces():
                self._modules.find(matrix, part, expert)
        for module, tied_to in {(tied, part.module) for each in matrices for part in each.parts for tied in part.tied}:
            if stored_apart(checkpoint, module, tied_to):
                raise StartupError(
                    f"{module} in {checkpoint.folder} differs from {tied_to}, but this launch holds the two as one; "
                    "start again with these weights, or with --config-override tie_word_embeddings=false"
                )

    def load(self, source: Source, ops: Ops, into: Any = None) -> Loaded:
        """`into` is what an earlier load of this source gave, to be overwritten."""

        def placed(values: Tensor | None, earlier: Tensor | None) -> Any:
            if values is None:
                return None
            return (ops.empty(tuple(values.shape), torch.float32) if earlier is None else earlier).copy_(values)

        weight, bias = self.read(source)
        if isinstance(source, VectorSource | BoundsSource | EqualizerSource):
            return placed(weight, into)
        if isinstance(source, NgramSource):
            return (into or MappedTable(weight)).map(weight)
        if isinstance(source, NormSource):
            return Norm(source.kind, source.eps, placed(weight, into and into.weight), placed(bias, into and into.bias))
        return Linear(ops.pack(weight, source.activation, into and into.weight), placed(bias, into and into.bias))

    def read(self, source: Source) -> tuple[Any, Tensor | None]:
        """A host tensor or `Matrix`, which the next read overwrites, and its bias. It raises all that `load` can."""
        modules = self._modules
        if isinstance(source, VectorSource):
            return modules.vector(source), None
        if isinstance(source, BoundsSource):
            return modules.bounds(source), None
        if isinstance(source, KvEqualizerSource):
            return find_kv_equalizers(modules, source), None
        if isinstance(source, LatentEqualizerSource):
            found = find_latent_equalizers(modules, source)
            return found * modules.vector(source.gains) if source.gains else found, None
        if isinstance(source, NgramSource):
            return find_table(self._checkpoint, source), None
        if isinstance(source, NormSource):
            return modules.vector(source.weight), modules.vector(source.bias) if source.bias else None
        bias = torch.cat([modules.bias(source, *piece) for piece in source.pieces()]) if source.bias else None
        return self._matrix(source), None if bias is None else _by_expert(source, bias)

    def _matrix(self, matrix: MatrixSource) -> Matrix:
        staged, free = {}, self._staging
        for name, (shape, dtype) in matrix.host_layout().items():
            size = math.prod(shape) * dtype.itemsize
            staged[name], free = free[:size].view(dtype).view(shape), free[_aligned(size) :]
        orders: dict[int, Tensor | None] = {}
        done, heads = 0, HeadReader(self._modules, matrix) if isinstance(matrix, HeadsSource) else None
        for part, expert in matrix.pieces():
            out, order = _rows(staged, done, done := done + len(part.taken)), None
            if heads:
                _convert(heads, matrix, part, expert, out)
            else:
                order = self._fill(matrix, part, expert, out)
            if not _same(orders.setdefault(expert, order), order):
                raise StartupError(
                    f"{part.of_expert(expert)} orders its inputs otherwise than the projections beside it, which is "
                    "not supported; choose a checkpoint without act-order"
                )
        tensors = {name: _by_expert(matrix, tensor) for name, tensor in staged.items()}
        if matrix.format.codes:
            tensors["equalizers"] = find_equalizers(heads or self._modules, matrix)
        if any(each and each.reordered for each in (matrix.format.groups, matrix.format.blocks)):
            plain = torch.arange(matrix.stored_width, dtype=torch.int32)
            tensors["order"] = _by_expert(
                matrix, torch.cat([plain if each is None else each for each in orders.values()])
            )
        elif any(each is not None for each in orders.values()):
            raise StartupError(
                f"{matrix.parts[0].of_expert(0)} has act-order, but the config does not say so; set its desc_act"
            )
        return Matrix(format=matrix.format, **tensors)

    def _fill(self, matrix: MatrixSource, part: Rows, expert: int, out: Staged) -> Tensor | None:
        """Gives the order of its inputs, if they have one."""
        found, stored = self._modules.find(matrix, part, expert)
        if stored and matrix.published and matrix.format.blocks:
            stored.read_blocks(found.taken.start, out["values"], matrix.format.row_length(matrix.columns.start))
            return None if stored.column_order is None else torch.tensor(stored.column_order).argsort().int()
        as_stored = len(matrix.columns) == matrix.stored_width and not found.transposed and not matrix.format.scaled
        if stored is None and matrix.published:
            groups, _ = self._modules.groups(matrix, found, expert)
            out["values"].copy_(groups.codes)
            quantize_scales(groups.scales, out["group_scales"], out["scales"])
            out["scales"] *= groups.factor
            if groups.zeros is not None:
                out["zeros"].copy_(groups.zeros)
            return groups.order
        if stored and (matrix.published or (as_stored and stored.dtype == matrix.format.dtype)):
            self._modules.codes(stored, found, out["values"])
            if matrix.published:
                out["scales"].copy_(self._modules.scales(stored, found))
        elif matrix.format.groups or matrix.format.blocks:
            self._rounder.fill(matrix, part, expert, out)
        else:
            _convert(self._modules, matrix, part, expert, out)
        return None


def _convert(modules: ModuleReader | HeadReader, matrix: MatrixSource, part: Rows, expert: int, whole: Staged) -> None:
    """Read rows that need another type, fewer columns or both."""
    done = 0
    for chunk in modules.float_rows(matrix, part, expert):
        out = _rows(whole, done, done := done + len(chunk))
        if matrix.format.scaled:
            quantize_rows(chunk, out["values"], out["scales"])
        else:
            values = out["values"].copy_(chunk[:, matrix.columns.start : matrix.columns.stop])
            if values.dtype == torch.float16 and values.isinf().any():
                raise StartupError(
                    f"the tensor {part.of_expert(expert)}.weight overflows float16; pass --dtype bfloat16"
                )


def _rows(staged: Staged, start: int, stop: int) -> Staged:
    return {name: tensor[start:stop] for name, tensor in staged.items()}


def _by_expert(matrix: MatrixSource, tensor: Tensor) -> Tensor:
    return tensor.unflatten(0, (matrix.num_experts, -1)) if matrix.num_experts else tensor


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other or (one is not None and other is not None and torch.equal(one, other))
