"""Declares routing tokens to experts, and summing what the experts give."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import Count
from lockstep.kernels.ops.base import Backend, op


class ExpertOps(Backend):
    @op
    def route(
        self,
        logits: Annotated[Tensor, "f32[T, E] strided"],
        normalize: bool,
        expert_ids: Annotated[Tensor, "i32[T, K]", "0 < K <= E"],
        shares: Annotated[Tensor, "f32[T, K]"],
        live: Count,
        bias: Annotated[Tensor | None, "f32[E]"] = None,
        scales: Annotated[Tensor | None, "f32[E]"] = None,
    ) -> None:
        """Softmax, then each token's K best experts, best first, ties to the lower index.

        With a `bias`, a sigmoid takes the softmax's place, and the bias is added to it only to rank the experts.
        With `normalize`, a token's routing weights are divided by their sum. Last, its expert's scale multiplies each.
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
