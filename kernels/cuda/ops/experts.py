"""Launches routing tokens to experts, and summing what the experts give."""

from torch import Tensor

from lockstep.kernels.cuda import rowwise
from lockstep.kernels.cuda.ops.base import Launcher, row_stride
from lockstep.kernels.cuda.sizes import power_of_two


class ExpertOps(Launcher):
    def route(
        self,
        logits: Tensor,
        normalize: bool,
        expert_ids: Tensor,
        shares: Tensor,
        live: Tensor,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        self.launch(
            rowwise.route, (len(logits),),
            logits, expert_ids, shares, live, logits.stride(0), logits.shape[1], shares.shape[1], int(normalize),
            bias, scales, BLOCK=max(32, power_of_two(logits.shape[1])), num_warps=1,
        )  # fmt: skip

    def combine_experts(self, x: Tensor, shares: Tensor, out: Tensor, live: Tensor) -> None:
        strides = row_stride(x), out.stride(0)
        self._by_column_blocks(rowwise.combine_experts, out, x, shares, out, live, *strides, out.shape[1], x.shape[1])
