"""Finds the modules that sources name in a checkpoint, however it stores them, and reads their rows."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.weights.blocks import is_native
from lockstep.shard.weights.checkpoint import FLOAT_DTYPES, PIECE_VALUES, Checkpoint, Stored
from lockstep.shard.weights.detection import WEIGHT_SUFFIXES, MatrixType, stored_scheme
from lockstep.shard.weights.published import Scheme
from lockstep.shard.weights.readers import PACKED_SUFFIXES, READERS, Groups, PackedModule, read_scales
from lockstep.shard.weights.sources import BoundsSource, MatrixSource, Rows, VectorSource

CHUNK_VALUES = 1 << 17  # converted at once: few enough to stay in the cache
ROUNDED_VALUES = 1 << 20  # rounded to 4 bits at once: enough to share among threads


def working_bytes(matrix: MatrixSource) -> int:
    """The most that reading one takes, beside its result."""
    width = matrix.stored_width
    largest = 32 * max(PIECE_VALUES, width) if matrix.format.blocks else 0
    for part in matrix.parts:
        if matrix.published and matrix.format.groups:
            largest = max(largest, 3 * part.total * width)
        elif turned := [each for each in part.choices if each.transposed or each.either_way]:
            largest = max(largest, *(4 * (len(each.taken) * width + each.total) for each in turned))
        largest = max([largest, *(3 * each.total * width for each in part.choices if each.packed)])
    rounded = (matrix.format.groups or matrix.format.blocks) and not matrix.published
    return largest + 8 * max(min(ROUNDED_VALUES, matrix.height * width) if rounded else 0, CHUNK_VALUES, width)


class ModuleReader:
    def __init__(self, checkpoint: Checkpoint, scheme: Scheme | None) -> None:
        self._checkpoint, self._scheme = checkpoint, scheme

    def find(self, matrix: MatrixSource, part: Rows, expert: int) -> tuple[Rows, Stored | None]:
        """The part or the first of its fallbacks that the checkpoint has, and its tensor unless that has 4 bits."""
        found = (
            (each, end)
            for each in part.choices
            for end in WEIGHT_SUFFIXES
            if self._checkpoint.get(each.of_expert(expert) + end)
        )
        part, end = next(found, (part, ".weight"))
        name, scheme = part.of_expert(expert) + end, self._scheme_of(part, expert)
        stored = self._checkpoint.find(name, None, part.if_missing)
        if end in PACKED_SUFFIXES and not scheme:
            raise StartupError(
                f"the tensor {name} has 4-bit weights, but the config does not say so; restore its quantization_config"
            )
        if matrix.published and matrix.format != (
            scheme.format(name, matrix.stored_width) if scheme else MatrixType.of(stored).blocks
        ):
            raise StartupError(
                f"the tensor {name} is not quantized as it was at the launch; start again with these weights"
            )
        if end in PACKED_SUFFIXES:
            return part, None
        stored.require([*FLOAT_DTYPES, *["I8"] * bool(scheme and scheme.kind == "int8")])
        if part.either_way and stored.shape[-2:] != (part.total, matrix.stored_width):
            part = replace(part, transposed=True)
        shape = (matrix.stored_width, part.total) if part.transposed else (part.total, matrix.stored_width)
        return part, self._slice(matrix, part, expert, name, shape)

    def groups(self, matrix: MatrixSource, found: Rows, expert: int) -> tuple[Groups, int]:
        """The rows of a 4-bit part, and the size of their groups."""
        scheme, name = self._scheme_of(found, expert), found.of_expert(expert)
        grouping = scheme and scheme.format(name, matrix.stored_width).groups
        assert scheme and grouping
        stack = (matrix.num_experts, expert) if _is_stacked(matrix, found) else (None, None)
        module = PackedModule(self._checkpoint, name, found.total, matrix.stored_width, grouping.size, *stack)
        return READERS[scheme.kind](module).rows(found.rows), grouping.size

    def scales(self, stored: Stored, part: Rows) -> Tensor:
        return read_scales(self._checkpoint, stored, self._block, part.taken, part.transposed)

    def codes(self, stored: Stored, part: Rows, out: Tensor) -> None:
        """A part's rows, in the type that they are stored in."""
        if part.transposed:
            out.copy_(_turn(stored, part))
        else:
            stored.read_rows(part.taken.start, out)

    def row_sizes(self, matrix: MatrixSource, part: Rows) -> Tensor:
        """In proportion to each row's peak. Blocks show that in their scales, without being dequantized."""
        found, stored = self.find(matrix, part, 0)
        if stored and is_native(stored.dtype_name):
            return stored.scale_peaks(found.taken)
        return torch.cat([chunk.abs_().amax(1) for chunk in self.float_rows(matrix, part)])

    def float_rows(self, matrix: MatrixSource, part: Rows, expert: int = 0) -> Iterator[Tensor]:
        """A part's whole rows, a chunk at a time, as float32."""
        return map(Tensor.float, self.rows(matrix, part, expert, CHUNK_VALUES))

    def rows(self, matrix: MatrixSource, part: Rows, expert: int, chunk_values: int) -> Iterator[Tensor]:
        """Likewise, but 16-bit floats may stay as they are stored."""
        part, stored = self.find(matrix, part, expert)
        rows, width = part.taken, matrix.stored_width
        wide = stored is not None and stored.dtype.itemsize > 1
        step = max((chunk_values if wide else CHUNK_VALUES) // width, 1)
        if stored is None:
            groups, size = self.groups(matrix, part, expert)
            yield from (groups.rows(slice(start, start + step)).dequantize(size) for start in range(0, len(rows), step))
        else:
            scales = None if wide else self.scales(stored, part)
            chunks = _turn(stored, part).split(step) if part.transposed else stored.chunks(rows, step)
            for index, chunk in enumerate(chunks):
                yield (
                    chunk if scales is None else chunk.float().mul_(self._spread(scales[index * step :][:step], width))
                )

    def bias(self, matrix: MatrixSource, part: Rows, expert: int = 0) -> Tensor:
        part = part if part.bias_module else self.find(matrix, part, expert)[0]
        module = part.bias_module or part.of_expert(expert)
        name = f"{module}_bias" if self._checkpoint.get(f"{module}_bias") else f"{module}.bias"
        return self._slice(matrix, part, expert, name, (part.total,)).read_floats()[part.rows]

    def vector(self, source: VectorSource) -> Tensor:
        values = torch.stack([self._checkpoint.find(name, source.shape).read_floats() for name in source.tensors])
        if source.taken:
            values = torch.cat([values[:, rows.start : rows.stop] for rows in source.taken], dim=1)
        if source.offset or source.scale != 1:
            values = (values + source.offset) * source.scale
        return values[0].flatten(1).T if source.transposed else values.flatten(1).squeeze(0)

    def bounds(self, source: BoundsSource) -> Tensor:
        low, high = (self._checkpoint.find(f"{source.name}_{end}", ()).read_scalar() for end in ("min", "max"))
        if not low <= high:
            raise StartupError(
                f"the tensor {source.name}_min is {low}, and {source.name}_max is {high}, so nothing lies between "
                "them; download the checkpoint again, or choose another"
            )
        return torch.tensor([[low], [high]]).expand(2, source.width)

    @property
    def _block(self) -> tuple[int, int] | None:
        schemes = (self._scheme, *self._scheme.others) if self._scheme else ()
        return next((each.block for each in schemes if each.block), None)

    def _scheme_of(self, part: Rows, expert: int) -> Scheme | None:
        return self._scheme and stored_scheme(self._checkpoint, self._scheme, part.of_expert(expert))

    def _slice(self, matrix: MatrixSource, part: Rows, expert: int, name: str, shape: tuple[int, ...]) -> Stored:
        if matrix.num_experts and _is_stacked(matrix, part):
            return self._checkpoint.find(name, (matrix.num_experts, *shape)).of_expert(expert)
        stored = self._checkpoint.find(name, None)
        folds = ((math.prod(stored.shape[:cut]), math.prod(stored.shape[cut:])) for cut in range(1, len(stored.shape)))
        if any(fold == shape for fold in folds):  # a convolution's weight, or a table for each of two axes
            return replace(stored, shape=shape)
        return self._checkpoint.find(name, shape)

    def _spread(self, scales: Tensor, width: int) -> Tensor:
        if self._block and scales.shape[1] > 1:
            return scales.repeat_interleave(self._block[1], dim=1)[:, :width]
        return scales


def _is_stacked(matrix: MatrixSource, part: Rows) -> bool:
    return bool(matrix.num_experts) and "{expert}" not in part.module


def _turn(stored: Stored, part: Rows) -> Tensor:
    height, width = stored.shape
    turned, step = torch.empty(len(part.taken), height), max(CHUNK_VALUES // width, 1)
    for out, chunk in zip(turned.split(step, dim=1), stored.chunks(range(height), step), strict=True):
        out.copy_(chunk[:, part.rows].T)
    return turned
