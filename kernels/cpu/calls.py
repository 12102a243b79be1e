"""Writes calls in the form that `native/arguments.h` reads."""

import struct

import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch, Heads, KvCache, Weight

Argument = Tensor | int | float | None

_MAX_DIMS = 4
_TENSOR = struct.Struct(f"<{3 + 2 * _MAX_DIMS}q")  # type, address, dimensions, sizes, strides
_INTEGER = struct.Struct(f"<qq{_TENSOR.size - 16}x")
_REAL = struct.Struct(f"<qd{_TENSOR.size - 16}x")
_DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.int8,
    torch.int32,
    torch.uint8,
)
_TYPES = {kind: number for number, kind in enumerate((None, int, float, *_DTYPES))}


class Program:
    """Calls to run as one. It keeps their tensors alive, since the library holds only addresses."""

    def __init__(self, scratch: Tensor | None) -> None:
        self.arguments: list[Argument] = [scratch]

    def add(self, op_number: int, *values: Argument | Weight | Heads | Batch | KvCache) -> None:
        arguments = [argument for value in values for argument in _flatten(value)]
        self.arguments += [op_number, len(arguments), *arguments]

    def encode(self) -> bytes:
        return b"".join(map(_encode, self.arguments))


def _flatten(value: Argument | Weight | Heads | Batch | KvCache) -> tuple[Argument, ...]:
    match value:
        case Weight():
            sizes = value.out_features, value.in_features, value.scale_block or 0, value.num_experts or 1
            return value.data, value.scales, *sizes
        case Heads():
            return value.query, value.kv, value.dim, value.group, value.offset
        case Batch():
            rows = value.token_ids, value.positions, value.sequences, value.query_starts, value.block_tables
            return *rows, value.num_tokens, value.num_sequences
        case KvCache():
            return value.data, value.scales
    return (value,)


def _encode(value: Argument) -> bytes:
    if isinstance(value, Tensor):
        if not value.is_cpu or value.dtype not in _TYPES or value.ndim > _MAX_DIMS:
            raise ValueError(f"the CPU kernels cannot take a {value.dtype} {tuple(value.shape)} on {value.device}")
        unused = (0,) * (_MAX_DIMS - value.ndim)
        layout = *value.shape, *unused, *value.stride(), *unused
        return _TENSOR.pack(_TYPES[value.dtype], value.data_ptr(), value.ndim, *layout)
    if isinstance(value, float):
        return _REAL.pack(_TYPES[float], value)
    return _INTEGER.pack(_TYPES[None if value is None else int], value or 0)
