"""Streams a rank's slice of a checkpoint to its device, one matrix at a time, through one staging buffer."""

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lockstep.kernels.layouts import Weight
from lockstep.kernels.ops import Ops
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.model.config import ModelConfig
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.tensors import (
    EMBEDDING,
    HEAD,
    Matrix,
    all_matrices,
    embedding_matrix,
    head_matrix,
    layer_matrices,
)
from lockstep.shard.weights.checkpoint import Checkpoint, Stored
from lockstep.shard.weights.formats import FP8, quantize_rows, read_scales

CHUNK_VALUES = 1 << 17  # converted at once: few enough to stay in the cache

PackedBytes = Callable[[int, int, torch.dtype, int | None], int]


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Tensor | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None
    output: Linear
    mlp_norm: Tensor
    router: Linear | None
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class ModelWeights:
    embedding: Weight
    layers: list[Layer]
    norm: Tensor
    head: Linear
    digest: str  # of the checkpoint, so equal on every rank


def weight_bytes(config: ModelConfig, partition: Partition, packed_bytes: PackedBytes) -> int:
    """What a rank's weights take on its device."""
    floats = (2 * config.num_layers + 1) * config.hidden_size + config.qk_norm * config.num_layers * 2 * config.head_dim
    total = 4 * floats
    for matrix in all_matrices(partition):
        copies = matrix.num_experts or 1
        total += copies * packed_bytes(matrix.height // copies, len(matrix.columns), matrix.dtype, matrix.scale_block)
        total += 4 * matrix.height * matrix.bias
    return total


def transient_bytes(config: ModelConfig, partition: Partition) -> int:
    """The host memory that loading takes beside the weights. It is given back before `load_weights` returns."""
    return sum(_staging_sizes(partition))


def load_weights(config: ModelConfig, path: str | Path, partition: Partition, ops: Ops) -> ModelWeights:
    with Checkpoint(Path(path)) as checkpoint:
        loader = _Loader(checkpoint, partition, ops)
        # A fault in the last tensor should not wait for all the others to load.
        for matrix in all_matrices(partition):
            loader.find_parts(matrix)
        embedding = loader.linear(embedding_matrix(partition))
        shared = head_matrix(partition) == embedding_matrix(partition)
        return ModelWeights(
            embedding=embedding.weight,
            head=embedding if shared else loader.linear(head_matrix(partition)),
            layers=[loader.layer(index) for index in range(config.num_layers)],
            norm=loader.norm("model.norm"),
            digest=checkpoint.digest(),
        )


def _staging_sizes(partition: Partition) -> tuple[int, int, int, int]:
    """Bytes for the largest matrix, for its scales, and for a chunk of rows as stored and as float32."""
    matrices = all_matrices(partition)
    values = max(matrix.height * len(matrix.columns) * matrix.dtype.itemsize for matrix in matrices)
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


class _Loader:
    def __init__(self, checkpoint: Checkpoint, partition: Partition, ops: Ops) -> None:
        self._checkpoint = checkpoint
        self._partition = partition
        self._config = partition.config
        self._ops = ops
        self._values, self._scales, self._stored_chunk, self._float_chunk = map(_Buffer, _staging_sizes(partition))

    def layer(self, index: int) -> Layer:
        matrices, name = layer_matrices(self._partition, index), f"model.layers.{index}"
        qk_norm = None
        if self._config.qk_norm:
            norms = [self._vector(f"{name}.self_attn.{kind}_norm.weight", self._config.head_dim) for kind in "qk"]
            qk_norm = self._to_device(torch.stack(norms))
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm"),
            qkv=self.linear(matrices.qkv),
            qk_norm=qk_norm,
            output=self.linear(matrices.output),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm"),
            router=self.linear(matrices.router) if matrices.router else None,
            gate_up=self.linear(matrices.gate_up),
            down=self.linear(matrices.down),
        )

    def norm(self, module: str) -> Tensor:
        return self._to_device(self._vector(f"{module}.weight", self._config.hidden_size))

    def linear(self, matrix: Matrix) -> Linear:
        values = self._values.view(matrix.dtype, matrix.height, len(matrix.columns))
        scales = self._scales.view(torch.float32, matrix.height, matrix.scales_per_row)
        heights = [len(part.taken) for part in matrix.parts]
        pieces = zip(matrix.parts, self.find_parts(matrix), values.split(heights), scales.split(heights), strict=True)
        for part, stored, part_values, part_scales in pieces:
            if matrix.published:
                stored.read_rows(part.taken.start, part_values)
                part_scales.copy_(self._read_scales(stored, part.taken))
            elif stored.dtype == matrix.dtype != FP8 and len(matrix.columns) == matrix.stored_width:
                stored.read_rows(part.taken.start, part_values)
            else:
                self._convert(stored, part.taken, matrix.columns, part_values, part_scales)
        if matrix.num_experts:
            values, scales = (tensor.unflatten(0, (matrix.num_experts, -1)) for tensor in (values, scales))
        weight = self._ops.pack(values, scales if matrix.scales_per_row else None, matrix.scale_block, matrix.gated)
        return Linear(weight, self._bias(matrix) if matrix.bias else None)

    def find_parts(self, matrix: Matrix) -> list[Stored]:
        found = []
        for part in matrix.parts:
            name, tensors = f"{part.module}.weight", self._checkpoint.tensors
            # Of two tied tensors, safetensors' own `save_model` keeps the head.
            if self._config.tied and part.module == EMBEDDING and name not in tensors and f"{HEAD}.weight" in tensors:
                name = f"{HEAD}.weight"
            stored = self._checkpoint.find(name, (part.total, matrix.stored_width))
            if stored.dtype != FP8 and matrix.published:
                raise StartupError(
                    f"the config says that {name} is fp8, but it is stored as {stored.dtype_name}; "
                    f"add {part.module} to the ignored modules of its quantization_config"
                )
            found.append(stored)
        return found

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
        scheme = self._config.published_fp8
        return read_scales(self._checkpoint, stored, scheme.block if scheme else None, rows)

    def _apply_scales(self, chunk: Tensor, scales: Tensor) -> None:
        scheme = self._config.published_fp8
        if scheme and scheme.block and scales.shape[1] > 1:
            scales = scales.repeat_interleave(scheme.block[1], dim=1)[:, : chunk.shape[1]]
        chunk.mul_(scales)

    def _bias(self, matrix: Matrix) -> Tensor:
        parts = [
            self._vector(f"{part.module}.bias", part.total)[part.taken.start : part.taken.stop] for part in matrix.parts
        ]
        return self._to_device(torch.cat(parts))

    def _vector(self, name: str, size: int) -> Tensor:
        return self._checkpoint.find(name, (size,)).read_floats()

    def _to_device(self, values: Tensor) -> Tensor:
        return self._ops.empty(tuple(values.shape), torch.float32).copy_(values)
