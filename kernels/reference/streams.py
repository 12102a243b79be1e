"""The ops on several residual streams."""

from torch import Tensor

from lockstep.kernels.layouts import Norm, Weight
from lockstep.kernels.ops import Ops


class StreamOps(Ops):
    def add_to_streams(
        self, x: Tensor, gates: Tensor | None, streams: Tensor, norm: Norm, out: Tensor, live: Tensor
    ) -> None:
        n, width = int(live), x.shape[1]
        each, update = streams[:n].unflatten(1, (-1, width)), x[:n, None].double()
        each.copy_(update if gates is None else each + 2 * gates[:n, :, None].sigmoid() * update)
        self.norm(streams, norm, out, live, width)

    def squeeze_streams(
        self, x: Tensor, weight: Weight, rank: int, out: Tensor, live: Tensor, addend: Tensor | None = None
    ) -> None:
        self.matmul(x, weight, out, live, addend=addend)
        inner = out[: int(live), :rank]
        inner *= inner.sigmoid()

    def blend_streams(self, x: Tensor, gates: Tensor, out: Tensor, live: Tensor) -> None:
        n = int(live)
        out[:n] = (x[:n].double() * gates[:n].sigmoid()).unflatten(1, (-1, out.shape[1])).sum(1)

    def offer_to_streams(self, queries: Tensor, keys: Tensor, value: Tensor, out: Tensor, live: Tensor) -> None:
        n, width = int(live), value.shape[1]
        scores = (queries[:n].double() * keys[:n]).unflatten(1, (-1, width)).sum(2, keepdim=True) * width**-0.5
        out[:n] = ((scores.sign() * scores.abs().clamp(min=1e-6).sqrt()).sigmoid() * value[:n, None]).flatten(1)
