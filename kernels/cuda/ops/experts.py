"""Launches routing tokens to experts, and summing what the experts give."""

from torch import Tensor

from lockstep.kernels.cuda import experts
from lockstep.kernels.cuda.ops.base import Launcher, row_stride
from lockstep.kernels.cuda.sizes import power_of_two
from lockstep.kernels.routing import Routing


class ExpertOps(Launcher):
    def route(
        self,
        logits: Tensor,
        rule: Routing,
        expert_ids: Tensor,
        shares: Tensor,
        live: Tensor,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        group_block = power_of_two(logits.shape[1] // rule.groups)
        self.launch(
            experts.route, (len(logits),),
            logits, expert_ids, shares, live, logits.stride(0), logits.shape[1], shares.shape[1], int(rule.normalize),
            bias, scales, rule.eps, rule.scale,
            SIGMOID=rule.sigmoid, GROUPS=rule.groups, KEPT=rule.kept_groups, TOP=rule.group_top,
            GROUP_BLOCK=group_block, BLOCK=max(32, power_of_two(rule.groups) * group_block), num_warps=1,
        )  # fmt: skip

    def combine_experts(self, x: Tensor, shares: Tensor, out: Tensor, live: Tensor) -> None:
        strides = row_stride(x), out.stride(0)
        self._by_column_blocks(experts.combine_experts, out, x, shares, out, live, *strides, out.shape[1], x.shape[1])
