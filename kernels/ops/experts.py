"""Declares routing tokens to experts, and summing what the experts give."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import Count
from lockstep.kernels.ops.base import Backend, op
from lockstep.kernels.routing import Routing


class ExpertOps(Backend):
    @op
    def route(
        self,
        logits: Annotated[Tensor, "f32[T, E] strided"],
        rule: Routing,
        expert_ids: Annotated[Tensor, "i32[T, K]", "0 < K <= E // groups * kept_groups"],
        shares: Annotated[Tensor, "f32[T, K]"],
        live: Count,
        bias: Annotated[Tensor | None, "f32[E]", "sigmoid"] = None,
        scales: Annotated[Tensor | None, "f32[E]"] = None,
    ) -> None:
        """Each token's K best experts, best first, and their routing weights, which `scales` multiplies by expert.

        An expert's rank is its weight, plus any `bias`.
        """

    @op
    def combine_experts(
        self,
        x: Annotated[Tensor, "act[T, K, N]"],
        shares: Annotated[Tensor, "f32[T, K]"],
        out: Annotated[Tensor, "act[T, N]"],
        live: Count,
    ) -> None:
        """out[t] = the sum of x[t, j] * shares[t, j], in the order of j."""
