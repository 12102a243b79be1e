"""Streams weights from a checkpoint to a device, one at a time, through one staging buffer."""

import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.layouts import Weight
from lockstep.kernels.ops import Ops
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.weights.checkpoint import Checkpoint, Stored
from lockstep.shard.weights.formats import FP8, quantize_rows
from lockstep.shard.weights.published import Fp8Scheme, read_scales
from lockstep.shard.weights.sources import MatrixSource, Rows, Source, VectorSource

CHUNK_VALUES = 1 << 17  # converted at once: few enough to stay in the cache


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Tensor | None


def staging_sizes(sources: Sequence[Source]) -> tuple[int, int, int, int]:
    """A loader's host memory: for the largest matrix, its scales, and a chunk of rows as stored and as float32."""
    matrices = [source for source in sources if isinstance(source, MatrixSource)]
    values = max(matrix.height * len(matrix.columns) * matrix.format.dtype.itemsize for matrix in matrices)
    scales = max(matrix.height * matrix.scales_per_row * 4 for matrix in matrices)
    chunk = 4 * max(CHUNK_VALUES, *(matrix.stored_width for matrix in matrices))
    return values, max(scales, 4), chunk, chunk


class _Buffer:
    """Mapped memory, which goes back to the system when dropped. malloc may keep what it is given back."""

    def __init__(self, num_bytes: int) -> None:
        memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)

    def view(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return self._bytes[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


class Loader:
    def __init__(self, checkpoint: Checkpoint, sources: Sequence[Source], scheme: Fp8Scheme | None, ops: Ops) -> None:
        self._checkpoint, self._block, self._ops = checkpoint, scheme.block if scheme else None, ops
        self._values, self._scales, self._stored_chunk, self._float_chunk = map(_Buffer, staging_sizes(sources))
        # A fault in the last tensor should not wait for all the others to load.
        for matrix in (source for source in sources if isinstance(source, MatrixSource)):
            for part in matrix.parts:
                self._find(matrix, part)

    def load(self, source: Source) -> Tensor | Linear:
        if isinstance(source, VectorSource):
            vectors = [self.vector(f"{module}.weight", source.size) for module in source.modules]
            return self._to_device(torch.stack(vectors).squeeze(0))
        return Linear(self._matrix(source), self._bias(source) if source.bias else None)

    def _matrix(self, matrix: MatrixSource) -> Weight:
        format = matrix.format
        values = self._values.view(format.dtype, matrix.height, len(matrix.columns))
        scales = self._scales.view(torch.float32, matrix.height, matrix.scales_per_row)
        heights = [len(part.taken) for part in matrix.parts]
        for part, part_values, part_scales in zip(
            matrix.parts, values.split(heights), scales.split(heights), strict=True
        ):
            stored = self._find(matrix, part)
            if matrix.published:
                stored.read_rows(part.taken.start, part_values)
                part_scales.copy_(self._read_scales(stored, part.taken))
            elif stored.dtype == format.dtype and not format.scaled and len(matrix.columns) == matrix.stored_width:
                stored.read_rows(part.taken.start, part_values)
            else:
                self._convert(matrix, part, part_values, part_scales)
        if matrix.num_experts:
            values, scales = (tensor.unflatten(0, (matrix.num_experts, -1)) for tensor in (values, scales))
        return self._ops.pack(values, scales if format.scaled else None, format.scale_block, matrix.activation)

    def _find(self, matrix: MatrixSource, part: Rows) -> Stored:
        name, tensors = f"{part.module}.weight", self._checkpoint.tensors
        if part.fallback and name not in tensors and f"{part.fallback}.weight" in tensors:
            name = f"{part.fallback}.weight"
        stored = self._checkpoint.find(name, (part.total, matrix.stored_width))
        if stored.dtype != matrix.format.dtype and matrix.published:
            raise StartupError(
                f"the config says that {name} is fp8, but it is stored as {stored.dtype_name}; "
                f"add {part.module} to the ignored modules of its quantization_config"
            )
        return stored

    def float_rows(self, matrix: MatrixSource, part: Rows) -> Iterator[Tensor]:
        """A part's whole rows, a chunk at a time, as float32 that the next chunk overwrites."""
        stored, rows, width = self._find(matrix, part), part.taken, matrix.stored_width
        step = max(CHUNK_VALUES // width, 1)
        scales = self._read_scales(stored, rows) if stored.dtype == FP8 else None
        for start in range(0, len(rows), step):
            shape = min(step, len(rows) - start), width
            chunk = stored.read_rows(rows.start + start, self._stored_chunk.view(stored.dtype, *shape))
            chunk = self._float_chunk.view(torch.float32, *shape).copy_(chunk)
            yield chunk if scales is None else chunk.mul_(self._spread(scales[start : start + step], width))

    def _convert(self, matrix: MatrixSource, part: Rows, values: Tensor, scales: Tensor) -> None:
        """Read rows that need another type, fewer columns or both."""
        done = 0
        for chunk in self.float_rows(matrix, part):
            rows = slice(done, done := done + len(chunk))
            if matrix.format.scaled:
                quantize_rows(chunk, values[rows], scales[rows])
                continue
            values[rows] = chunk[:, matrix.columns.start : matrix.columns.stop]
            if values.dtype == torch.float16 and values[rows].isinf().any():
                raise StartupError(f"the tensor {part.module}.weight overflows float16; pass --dtype bfloat16")

    def _read_scales(self, stored: Stored, rows: range) -> Tensor:
        return read_scales(self._checkpoint, stored, self._block, rows)

    def _spread(self, scales: Tensor, width: int) -> Tensor:
        if self._block and scales.shape[1] > 1:
            return scales.repeat_interleave(self._block[1], dim=1)[:, :width]
        return scales

    def _bias(self, matrix: MatrixSource) -> Tensor:
        parts = [
            self.vector(f"{part.module}.bias", part.total)[part.taken.start : part.taken.stop] for part in matrix.parts
        ]
        return self._to_device(torch.cat(parts))

    def vector(self, name: str, size: int) -> Tensor:
        return self._checkpoint.find(name, (size,)).read_floats()

    def _to_device(self, values: Tensor) -> Tensor:
        return self._ops.empty(tuple(values.shape), torch.float32).copy_(values)
