"""Writes calls in the form that `native/arguments.h` reads."""

import struct
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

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
    torch.int16,
    torch.int64,
)
_TYPES = {kind: number for number, kind in enumerate((None, int, float, *_DTYPES))}


class Program:
    """Calls to run as one. It keeps their tensors alive, since the library holds only addresses."""

    def __init__(self, scratch: Tensor | None) -> None:
        self.arguments: list[Argument] = [scratch]

    def add(self, op_number: int, *values: Any) -> None:
        arguments = [argument for value in values for argument in _spread(value)]
        self.arguments += [op_number, len(arguments), *arguments]

    def encode(self) -> bytes:
        return b"".join(map(_encode, self.arguments))


def _spread(value: Any) -> list[Argument]:
    return list(vars(value).values()) if is_dataclass(value) else [value]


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
