"""The one op on residual streams that needs no code of its own on a CPU."""

from torch import Tensor

from lockstep.kernels.layouts import Weight
from lockstep.kernels.ops import Ops


class StreamOps(Ops):
    def squeeze_streams(
        self, x: Tensor, weight: Weight, rank: int, out: Tensor, live: Tensor, addend: Tensor | None = None
    ) -> None:
        self.matmul(x, weight, out, live, addend=addend)
        self.multiply(out[:, :rank], out[:, :rank], live, sigmoid=True)
