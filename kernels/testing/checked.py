"""Holds calls against the annotations of `kernels/ops/`, in front of a backend whose kernels trust their arguments.

Nothing here reads a tensor's values, so the checks are safe inside a capture and cost nothing at a replay.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lockstep.kernels import layouts, routing, sampling
from lockstep.kernels.layouts import KV_CODES, Activation, Extent, Matrix, Weight
from lockstep.kernels.ops import Ops

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
QUANTIZED = (torch.float8_e4m3fn, torch.int8, torch.uint8)
DTYPES = {"i32": (torch.int32,), "u8": (torch.uint8,), "f32": (torch.float32,), "kv": (*FLOATS, *KV_CODES)}
SHAPE = re.compile(r"(\w+)\[(.*?)\]( strided)?")
CONSTANTS = vars(layouts) | vars(routing) | vars(sampling)


class CheckedOps(Ops):
    """Raises ValueError for a call that breaks its op's declaration. On `meta`, ops only check."""

    def __init__(self, ops: Ops) -> None:
        self.backend = ops
        self.device = ops.device
        self.activation_dtype = ops.activation_dtype
        self.skips_padding = ops.skips_padding

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.backend.empty(shape, dtype)

    def reserve(self, extent: Extent) -> None:
        self._check(Extent, vars(extent), {})
        self.backend.reserve(extent)

    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, into: Weight | None = None) -> Weight:
        values, format, scales, block = matrix.values, matrix.format, matrix.scales, matrix.format.scale_block
        _require(values.dim() in (2, 3), f"a weight has 2 or 3 dimensions, not {values.dim()}")
        _require(values.dtype in FLOATS + QUANTIZED, f"a weight cannot be {values.dtype}")
        scaled = values.dtype in QUANTIZED and not format.blocks
        _require((scales is not None) == scaled, "codes outside of blocks, and no other weights, have scales")
        _require(values.shape[-1] == format.row_length(matrix.in_features), "a row ends within a block")
        _require(block is None or (scales is not None and block > 0), f"bad scale block {block}")
        _require(not activation.gated or matrix.rows % 2 == 0, "a gated weight has an even number of rows")
        if scales is not None:
            shape = (*values.shape[:-1], format.scales_per_row(matrix.in_features))
            _require(scales.shape == shape, f"scales have shape {tuple(scales.shape)}, not {shape}")
            _require(scales.dtype == torch.float32, f"scales are {scales.dtype}, not float32")
        return self.backend.pack(matrix, activation, into)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return self.backend.capture(step)

    def call(self, op: str, *arguments: Any) -> None:
        declaration = getattr(Ops, op)
        self._check(declaration, dict(zip(declaration.__annotations__, arguments, strict=False)), {})
        if self.device.type != "meta":
            getattr(self.backend, op)(*arguments)

    def _check(self, declaration: Any, values: Mapping[str, Any], scope: dict[str, Any]) -> None:
        """`declaration` is an op or a bundle. `scope` gathers the call's arguments, and its sizes as they are met."""
        scope.update(values)
        for name, value in values.items():
            if is_dataclass(value):
                self._check(type(value), vars(value), scope)
            for rule in getattr(declaration.__annotations__[name], "__metadata__", ()) if value is not None else ():
                if not (forms := SHAPE.findall(rule)):
                    _require(_evaluate(rule, scope), f"{declaration.__name__} needs {rule}")
                elif not any(self._fits(value, scope, *form) for form in forms):
                    found = f"{value.dtype} {list(value.shape)} with strides {value.stride()} on {value.device}"
                    sizes = {letter: size for letter, size in scope.items() if letter.isupper()}
                    raise ValueError(f"{name} of {declaration.__name__} is {found}, not {rule} with {sizes}")

    def _fits(self, tensor: Tensor, scope: dict[str, Any], kind: str, shape: str, strided: str) -> bool:
        dtypes, sizes = DTYPES.get(kind, (self.activation_dtype,)), shape.split(", ")
        if tensor.device != self.device or tensor.dtype not in dtypes or tensor.ndim != len(sizes):
            return False
        for wanted, size in zip(sizes, tensor.shape, strict=True):
            if len(wanted) == 1 and wanted.isupper():
                scope.setdefault(wanted, size)
            if wanted != "_" and _evaluate(wanted, scope) != size:
                return False
        return tensor.is_contiguous() or (bool(strided or kind == "act") and _is_column_slice(tensor))


def _is_column_slice(tensor: Tensor) -> bool:
    even = tensor.ndim < 3 or min(tensor.shape[:2]) == 1 or tensor.stride(0) == tensor.shape[1] * tensor.stride(1)
    return even and (tensor.shape[-1] == 1 or tensor.stride(-1) == 1)


def _evaluate(expression: str, scope: Mapping[str, Any]) -> Any:
    return eval(_compiled(expression), CONSTANTS, scope)


@cache
def _compiled(expression: str) -> Any:
    return compile(expression, "an op's declaration", "eval")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
