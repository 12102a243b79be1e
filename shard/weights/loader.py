"""Streams weights from a checkpoint to a device, one at a time, through one staging buffer."""

import math
import mmap
from collections.abc import Sequence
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
        self._checkpoint, self._scheme, self._ops = checkpoint, scheme, ops
        self._values, self._scales, self._stored_chunk, self._float_chunk = map(_Buffer, staging_sizes(sources))
        # A fault in the last tensor should not wait for all the others to load.
        for matrix in (source for source in sources if isinstance(source, MatrixSource)):
            for part in matrix.parts:
                self._find(matrix, part)

    def load(self, source: Source) -> Tensor | Linear:
        if isinstance(source, VectorSource):
            vectors = [self._vector(f"{module}.weight", source.size) for module in source.modules]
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
                self._convert(stored, part.taken, matrix.columns, part_values, part_scales)
        if matrix.num_experts:
            values, scales = (tensor.unflatten(0, (matrix.num_experts, -1)) for tensor in (values, scales))
        return self._ops.pack(values, scales if format.scaled else None, format.scale_block, matrix.gated)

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

    def _convert(self, stored: Stored, rows: range, columns: range, values: Tensor, scales: Tensor) -> None:
        """Read rows that need another type, fewer columns or both."""
        width = stored.shape[1]
        step = max(CHUNK_VALUES // width, 1)
        stored_scales = self._read_scales(stored, rows) if stored.dtype == FP8 else None
        for start in range(0, len(rows), step):
            out = values[start : start + step]
            chunk = stored.read_rows(rows.start + start, self._stored_chunk.view(stored.dtype, len(out), width))
            if stored_scales is not None or scales.numel():
                chunk = self._float_chunk.view(torch.float32, len(out), width).copy_(chunk)
            if stored_scales is not None:
                self._apply_scales(chunk, stored_scales[start : start + step])
            if scales.numel():
                quantize_rows(chunk, out, scales[start : start + step])
            else:
                out.copy_(chunk[:, columns.start : columns.stop])
                if out.dtype == torch.float16 != stored.dtype and out.isinf().any():
                    raise StartupError(f"the tensor {stored.name} overflows float16; pass --dtype bfloat16")
        if not scales.isfinite().all():
            raise StartupError(f"the tensor {stored.name} holds values that are not finite; choose another checkpoint")

    def _read_scales(self, stored: Stored, rows: range) -> Tensor:
        scheme = self._scheme
        return read_scales(self._checkpoint, stored, scheme.block if scheme else None, rows)

    def _apply_scales(self, chunk: Tensor, scales: Tensor) -> None:
        scheme = self._scheme
        if scheme and scheme.block and scales.shape[1] > 1:
            scales = scales.repeat_interleave(scheme.block[1], dim=1)[:, : chunk.shape[1]]
        chunk.mul_(scales)

    def _bias(self, matrix: MatrixSource) -> Tensor:
        parts = [
            self._vector(f"{part.module}.bias", part.total)[part.taken.start : part.taken.stop] for part in matrix.parts
        ]
        return self._to_device(torch.cat(parts))

    def _vector(self, name: str, size: int) -> Tensor:
        return self._checkpoint.find(name, (size,)).read_floats()

    def _to_device(self, values: Tensor) -> Tensor:
        return self._ops.empty(tuple(values.shape), torch.float32).copy_(values)
