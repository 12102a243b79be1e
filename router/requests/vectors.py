"""The last arithmetic on embeddings and scores: unit length, sigmoid and softmax.

It has the same bits on every CPU, since each operation is one that IEEE 754 rounds exactly, in float64 and in a fixed
order. NumPy's `exp`, `sum` and `dot` follow the instruction set.
"""

import asyncio
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lockstep.proto.source.task import Task
from lockstep.router.errors import GenerationError
from lockstep.router.requests.pool_request import PoolRequest

Rows = NDArray[np.float32]
_Doubles = NDArray[np.float64]

_SLICE_FLOATS = 64 << 10  # are finished between two rounds of the event loop
_LEAST_LENGTH = 1e-12  # as in torch.nn.functional.normalize
_LN2 = 0.6931471805599453
_TAYLOR = [1 / math.factorial(power) for power in range(11, -1, -1)]
_LARGEST_EXPONENT = 200.0  # whose exponential, and its inverse, are beyond float32


async def finish(floats: bytearray, width: int, request: PoolRequest, task: Task) -> Rows:
    """The model's own `dimensions` are cut after its scaling, as in sentence-transformers. A request's were before."""
    rows = np.frombuffer(floats, np.float32).reshape(-1, width)
    last: Callable[[Rows], None] | None
    if task.kind == "classify":
        last = {"sigmoid": sigmoid, "softmax": softmax}.get(request.activation or task.activation)
    else:
        normalize = task.normalize if request.normalize is None else request.normalize
        last = scale_to_unit_length if normalize else None
    count = max(1, _SLICE_FLOATS // width)
    for start in range(0, len(rows), count):
        if start:
            await asyncio.sleep(0)
        part = rows[start : start + count]
        if not (finite := np.isfinite(part)).all():
            raise GenerationError(f"the model's output for input {start + finite.all(axis=1).argmin()} is not finite")
        if last:
            last(part)
    return np.ascontiguousarray(rows[:, : request.dimensions or task.dimensions])


def scale_to_unit_length(rows: Rows) -> None:
    np.divide(rows, np.maximum(np.sqrt(_sums(np.square(rows, dtype=np.float64))), _LEAST_LENGTH), out=rows)


def sigmoid(rows: Rows) -> None:
    rows[:] = 1 / (1 + _exp(-rows.astype(np.float64)))


def softmax(rows: Rows) -> None:
    powers = _exp(rows.astype(np.float64) - rows.max(axis=1, keepdims=True))
    rows[:] = powers / _sums(powers)


def _sums(rows: _Doubles) -> _Doubles:
    return np.add.accumulate(rows, axis=1)[:, -1:]


def _exp(exponents: _Doubles) -> _Doubles:
    exponents = np.clip(exponents, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    twos = np.rint(exponents / _LN2)
    rest, series = exponents - twos * _LN2, np.zeros_like(exponents)
    for coefficient in _TAYLOR:
        series = series * rest + coefficient
    return np.ldexp(series, twos.astype(np.int32))
