"""Streams weights from a checkpoint to a device, one at a time, through one staging buffer."""

import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.layouts import Norm, Weight
from lockstep.kernels.ops import Ops
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.weights.checkpoint import Checkpoint, Stored
from lockstep.shard.weights.formats import FP8, quantize_rows
from lockstep.shard.weights.published import Fp8Scheme, read_scales
from lockstep.shard.weights.sources import MatrixSource, NormSource, Rows, Source, VectorSource

CHUNK_VALUES = 1 << 17  # converted at once: few enough to stay in the cache


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Tensor | None


def staging_sizes(sources: Sequence[Source]) -> tuple[int, ...]:
    """A loader's host memory: the largest matrix, its scales, a chunk as stored and as float32, a transposed part."""
    matrices = [source for source in sources if isinstance(source, MatrixSource)]
    values = max(matrix.height * len(matrix.columns) * matrix.format.dtype.itemsize for matrix in matrices)
    scales = max(matrix.height * matrix.scales_per_row * 4 for matrix in matrices)
    transposed = [(part, matrix.stored_width) for matrix in matrices for part in matrix.parts if part.transposed]
    chunk = 4 * max(CHUNK_VALUES, *(each.stored_width for each in matrices), *(part.total for part, _ in transposed))
    turned = max((4 * len(part.taken) * width for part, width in transposed), default=0)
    return values, max(scales, 4), chunk, chunk, turned


class _Buffer:
    """Mapped memory, which goes back to the system when dropped. malloc may keep what it is given back."""

    def __init__(self, num_bytes: int) -> None:
        memory = mmap.mmap(-1, max(num_bytes, 1), flags=mmap.MAP_PRIVATE)
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)

    def view(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self._bytes[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


class Loader:
    def __init__(self, checkpoint: Checkpoint, sources: Sequence[Source], scheme: Fp8Scheme | None, ops: Ops) -> None:
        self._checkpoint, self._block, self._ops = checkpoint, scheme.block if scheme else None, ops
        buffers = map(_Buffer, staging_sizes(sources))
        self._values, self._scales, self._stored_chunk, self._float_chunk, self._turned = buffers
        # A fault in the last tensor should not wait for all the others to load.
        for matrix in (source for source in sources if isinstance(source, MatrixSource)):
            for part, expert in _pieces(matrix):
                self._find(matrix, part, expert)

    def load(self, source: Source) -> Tensor | Norm | Linear:
        if isinstance(source, VectorSource):
            return self._to_device(self.vector(source))
        if isinstance(source, NormSource):
            bias = self._to_device(self.vector(source.bias)) if source.bias else None
            return Norm(source.kind, source.eps, self._to_device(self.vector(source.weight)), bias)
        if not source.bias:
            return Linear(self._matrix(source), None)
        bias = torch.cat([self.bias(source, *piece) for piece in _pieces(source)])
        return Linear(
            self._matrix(source), self._to_device(bias.view(source.num_experts, -1) if source.num_experts else bias)
        )

    def _matrix(self, matrix: MatrixSource) -> Weight:
        format = matrix.format
        values = self._values.view(format.dtype, matrix.height, len(matrix.columns))
        scales = self._scales.view(torch.float32, matrix.height, matrix.scales_per_row)
        done = 0
        for part, expert in _pieces(matrix):
            rows = slice(done, done := done + len(part.taken))
            found, stored = self._find(matrix, part, expert)
            as_stored = len(matrix.columns) == matrix.stored_width and not found.transposed
            if matrix.published:
                stored.read_rows(found.taken.start, values[rows])
                scales[rows] = self._read_scales(stored, found.taken)
            elif stored.dtype == format.dtype and not format.scaled and as_stored:
                stored.read_rows(found.taken.start, values[rows])
            else:
                self._convert(matrix, part, expert, values[rows], scales[rows])
        if matrix.num_experts:
            values, scales = (tensor.unflatten(0, (matrix.num_experts, -1)) for tensor in (values, scales))
        return self._ops.pack(values, scales if format.scaled else None, format.scale_block, matrix.activation)

    def _find(self, matrix: MatrixSource, part: Rows, expert: int) -> tuple[Rows, Stored]:
        """The part or the first of its fallbacks that the checkpoint has. A tensor of all experts may be bare."""
        names = ((each, each.of_expert(expert) + end) for each in (part, *part.fallbacks) for end in (".weight", ""))
        missing = part, f"{part.of_expert(expert)}.weight"
        part, name = next(((each, name) for each, name in names if self._checkpoint.get(name)), missing)
        shape = (matrix.stored_width, part.total) if part.transposed else (part.total, matrix.stored_width)
        stored = self._slice(matrix, part, expert, name, shape)
        if stored.dtype != matrix.format.dtype and matrix.published:
            raise StartupError(
                f"the config says that {name} is fp8, but it is stored as {stored.dtype_name}; "
                f"add {part.of_expert(expert)} to the ignored modules of its quantization_config"
            )
        if stored.dtype == FP8 and part.transposed:
            raise StartupError(
                f"{name} is both transposed and fp8, which is not supported; use --quantize on its source"
            )
        return part, stored

    def _slice(self, matrix: MatrixSource, part: Rows, expert: int, name: str, shape: tuple[int, ...]) -> Stored:
        if matrix.num_experts and "{expert}" not in part.module:
            return self._checkpoint.find(name, (matrix.num_experts, *shape)).of_expert(expert)
        return self._checkpoint.find(name, shape)

    def float_rows(self, matrix: MatrixSource, part: Rows, expert: int = 0) -> Iterator[Tensor]:
        """A part's whole rows, a chunk at a time, as float32 that the next chunk overwrites."""
        part, stored = self._find(matrix, part, expert)
        rows, width = part.taken, matrix.stored_width
        step = max(CHUNK_VALUES // width, 1)
        if part.transposed:
            yield from self._turn(stored, rows).split(step)
            return
        scales = self._read_scales(stored, rows) if stored.dtype == FP8 else None
        for start in range(0, len(rows), step):
            shape = min(step, len(rows) - start), width
            chunk = stored.read_rows(rows.start + start, self._stored_chunk.view(stored.dtype, *shape))
            chunk = self._float_chunk.view(torch.float32, *shape).copy_(chunk)
            yield chunk if scales is None else chunk.mul_(self._spread(scales[start : start + step], width))

    def _turn(self, stored: Stored, columns: range) -> Tensor:
        height, width = stored.shape
        turned, step = self._turned.view(torch.float32, len(columns), height), max(CHUNK_VALUES // width, 1)
        for start in range(0, height, step):
            chunk = stored.read_rows(start, self._stored_chunk.view(stored.dtype, min(step, height - start), width))
            turned[:, start : start + step] = chunk[:, _as_slice(columns)].T
        return turned

    def _convert(self, matrix: MatrixSource, part: Rows, expert: int, values: Tensor, scales: Tensor) -> None:
        """Read rows that need another type, fewer columns or both."""
        done = 0
        for chunk in self.float_rows(matrix, part, expert):
            rows = slice(done, done := done + len(chunk))
            if matrix.format.scaled:
                quantize_rows(chunk, values[rows], scales[rows])
                continue
            values[rows] = chunk[:, matrix.columns.start : matrix.columns.stop]
            if values.dtype == torch.float16 and values[rows].isinf().any():
                raise StartupError(
                    f"the tensor {part.of_expert(expert)}.weight overflows float16; pass --dtype bfloat16"
                )

    def _read_scales(self, stored: Stored, rows: range) -> Tensor:
        return read_scales(self._checkpoint, stored, self._block, rows)

    def _spread(self, scales: Tensor, width: int) -> Tensor:
        if self._block and scales.shape[1] > 1:
            return scales.repeat_interleave(self._block[1], dim=1)[:, :width]
        return scales

    def bias(self, matrix: MatrixSource, part: Rows, expert: int = 0) -> Tensor:
        part, weight = (part, None) if part.bias_module else self._find(matrix, part, expert)
        bare = weight and not weight.name.endswith(".weight")
        name = (part.bias_module or part.of_expert(expert)) + ("_bias" if bare else ".bias")
        return self._slice(matrix, part, expert, name, (part.total,)).read_floats()[_as_slice(part.taken)]

    def vector(self, source: VectorSource) -> Tensor:
        values = torch.stack([self._checkpoint.find(name, source.shape).read_floats() for name in source.tensors])
        if source.taken:
            values = torch.cat([values[:, _as_slice(rows)] for rows in source.taken], dim=1)
        if source.offset or source.scale != 1:
            values = (values + source.offset) * source.scale
        return values.flatten(1).squeeze(0)

    def _to_device(self, values: Tensor) -> Tensor:
        return self._ops.empty(tuple(values.shape), torch.float32).copy_(values)


def _pieces(matrix: MatrixSource) -> Iterator[tuple[Rows, int]]:
    return ((part, expert) for expert in range(matrix.num_experts or 1) for part in matrix.parts)


def _as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)
