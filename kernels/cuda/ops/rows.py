"""Launches ops on rows: norms, arithmetic, and moving rows."""

from torch import Tensor

from lockstep.kernels.cuda import rowwise
from lockstep.kernels.cuda.ops.base import COLUMN_BLOCK, Launcher, row_options
from lockstep.kernels.cuda.sizes import ceil_div
from lockstep.kernels.layouts import Activation, Norm


class RowOps(Launcher):
    def add_norm(
        self,
        x: Tensor,
        residual: Tensor,
        norm: Norm,
        out: Tensor,
        live: Tensor,
        first: bool = False,
        post: bool = False,
    ) -> None:
        self.launch(
            rowwise.add_norm, (len(x),),
            x, residual, norm.weight, norm.bias, out, live, x.stride(0), residual.stride(0), out.stride(0), x.shape[1],
            float(norm.eps), int(first), POST=post, KIND=norm.kind.name, **row_options(x.shape[1]),
        )  # fmt: skip

    def norm(self, x: Tensor, norm: Norm, out: Tensor, live: Tensor, group: int | None = None) -> None:
        width = group or x.shape[1]
        self.launch(
            rowwise.norm, (len(x), x.shape[1] // width),
            x, norm.weight, norm.bias, out, live, x.stride(0), out.stride(0), width, float(norm.eps),
            KIND=norm.kind.name, **row_options(width),
        )  # fmt: skip

    def add(self, x: Tensor, y: Tensor, live: Tensor, scale: float = 1.0) -> None:
        self._update("ADD", x, y, live, scale)

    def multiply(self, x: Tensor, y: Tensor, live: Tensor, sigmoid: bool = False) -> None:
        self._update("GATE" if sigmoid else "MULTIPLY", x, y, live)

    def rescale(self, x: Tensor, scale: float, live: Tensor, cap: float | None = None, hard: bool = False) -> None:
        self._update("SCALE" if cap is None else "CLAMP" if hard else "SOFT_CAP", x, None, live, scale, cap or 0.0)

    def clamp(self, x: Tensor, bounds: Tensor, out: Tensor, live: Tensor) -> None:
        self._by_column_blocks(rowwise.clamp, x, x, bounds, out, live, x.stride(0), out.stride(0), x.shape[1])

    def activate(self, x: Tensor, activation: Activation, live: Tensor, up: Tensor | None = None) -> None:
        self._update("ACTIVATE" if up is None else "ACTIVATE_GATED", x, up, live, activation=activation)

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor, live: Tensor) -> None:
        self._by_column_blocks(rowwise.take_rows, out, x, rows, out, live, x.stride(0), out.stride(0), out.shape[1])

    def put_rows(self, x: Tensor, rows: Tensor, out: Tensor, live: Tensor) -> None:
        self._by_column_blocks(rowwise.put_rows, x, x, rows, out, live, x.stride(0), out.stride(0), x.shape[1])

    def _update(
        self,
        kind: str,
        x: Tensor,
        y: Tensor | None,
        live: Tensor,
        scale: float = 1.0,
        cap: float = 0.0,
        activation: Activation = Activation.NONE,
    ) -> None:
        run = 1 if y is None else 0 if y.shape[1] == 1 else x.shape[1] // y.shape[1]
        self.launch(
            rowwise.update, (len(x), ceil_div(x.shape[1], COLUMN_BLOCK)),
            x, y, live, x.stride(0), 0 if y is None else y.stride(0), x.shape[1], float(scale), float(cap),
            KIND=kind, ACTIVATION=activation.name, RUN=run, BLOCK=COLUMN_BLOCK,
        )  # fmt: skip
