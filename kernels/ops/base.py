"""What a backend has besides its ops, and how an op is declared."""

import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

import torch
from torch import Tensor

from lockstep.kernels.layouts import Activation, Extent, Matrix, Weight

Declaration = TypeVar("Declaration", bound=Callable[..., None])
Rows = Annotated[Tensor, "act[T, N] | f32[T, N] strided"]


def op(declaration: Declaration) -> Declaration:
    """A backend that does not override the op gets it as `call(name, *arguments)`, defaults filled in."""
    signature = inspect.signature(declaration)

    @functools.wraps(declaration)
    def forward(self: "Backend", *arguments: Any, **keywords: Any) -> None:
        bound = signature.bind(self, *arguments, **keywords)
        bound.apply_defaults()
        self.call(declaration.__name__, *bound.args[1:])

    return cast(Declaration, forward)


class Backend:
    device: torch.device
    activation_dtype: torch.dtype
    skips_padding: bool  # padding costs nothing, so one capture at the largest size serves every step

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate a long-lived buffer in the way that suits the device. Never called during a step."""

    @abstractmethod
    def reserve(self, extent: Extent) -> None:
        """Allocate the backend's scratch memory, once, before any op runs. See its `scratch_bytes(extent)`."""

    @abstractmethod
    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, into: Weight | None = None) -> Weight:
        """Copy a matrix to the device in the backend's layout. Its matmuls end in `activation`.

        `into` is an earlier weight of the same shape and format. It is overwritten, so captured steps stay valid.
        """

    @abstractmethod
    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Record the ops that `step` calls and return a function that replays them. Recording need not run them."""

    def call(self, op: str, *arguments: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no {op}")
