"""Declares ops on rows: norms, arithmetic, and moving rows."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import Activation, Count, Norm
from lockstep.kernels.ops.base import Backend, Rows, op


class RowOps(Backend):
    @op
    def add_norm(
        self,
        x: Annotated[Tensor, "act[T, N]"],
        residual: Annotated[Tensor, "f32[T, N] strided"],
        norm: Norm,
        out: Annotated[Tensor, "act[T, N]"],
        live: Count,
        first: bool = False,
        post: bool = False,
    ) -> None:
        """residual += x (or residual = x, if `first`), then out = norm(residual).

        With `post`, the residual then becomes the normed row, unrounded, and a float32 `out` may be the residual.
        """

    @op
    def norm(
        self,
        x: Rows,
        norm: Norm,
        out: Annotated[Tensor, "act[T, N]"],
        live: Count,
        group: Annotated[int | None, "group > 0 and N % group == 0"] = None,
    ) -> None:
        """out = norm(x), over each `group` columns on their own or else over the row. `out` may be `x`."""

    @op
    def add(self, x: Rows, y: Rows, live: Count, scale: float = 1.0) -> None:
        """x = x * scale + y."""

    @op
    def multiply(
        self,
        x: Rows,
        y: Annotated[Tensor, "act[T, N] | f32[T, G] strided", "N % y.size(1) == 0"],
        live: Count,
        sigmoid: bool = False,
    ) -> None:
        """x *= y, or x *= sigmoid(y). Each column of a narrower `y` serves an equal run of columns."""

    @op
    def rescale(
        self, x: Rows, scale: float, live: Count, cap: Annotated[float | None, "cap > 0"] = None, hard: bool = False
    ) -> None:
        """x *= scale. Then, with a cap, x = cap * tanh(x / cap), or x is clamped to it if it is `hard`."""

    @op
    def clamp(
        self,
        x: Annotated[Tensor, "act[T, N]"],
        bounds: Annotated[Tensor, "f32[2, N]"],
        out: Annotated[Tensor, "act[T, N]"],
        live: Count,
    ) -> None:
        """out = x, each column kept from bounds[0] to bounds[1]. A NaN stays one, and `out` may be `x`."""

    @op
    def activate(
        self,
        x: Annotated[Tensor, "act[T, N]"],
        activation: Annotated[Activation, "activation.gated == (up is not None)"],
        live: Count,
        up: Annotated[Tensor | None, "act[T, N]"] = None,
    ) -> None:
        """x = activation(x), for where something comes between it and the matmul. Beside `up`, x is the gate."""

    @op
    def take_rows(
        self,
        x: Annotated[Tensor, "act[_, N] | f32[_, N] strided"],
        rows: Annotated[Tensor, "i32[R]"],
        out: Annotated[Tensor, "act[R, N] | f32[R, N] strided", "out.dtype == x.dtype"],
        live: Count,
    ) -> None:
        """out[i] = x[rows[i]], for activations or residuals."""

    @op
    def put_rows(
        self,
        x: Annotated[Tensor, "act[R, N]"],
        rows: Annotated[Tensor, "i32[R]"],
        out: Annotated[Tensor, "act[_, N]"],
        live: Count,
    ) -> None:
        """out[rows[i]] = x[i]."""
