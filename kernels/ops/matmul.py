"""Declares ops that read a packed weight."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import Count, Weight
from lockstep.kernels.ops.base import Backend, op


class MatmulOps(Backend):
    @op
    def embed(
        self,
        token_ids: Annotated[Tensor, "i32[T]"],
        table: Annotated[
            Weight, "table.data.itemsize > 1 or (table.block_type and table.order is None)", "table.num_experts is None"
        ],
        out: Annotated[Tensor, "act[T, table.in_features]"],
        live: Count,
    ) -> None:
        """out[t] = table[token_ids[t]]. The table may be the head's own weight."""

    @op
    def matmul(
        self,
        x: Annotated[Tensor, "act[T, weight.in_features]"],
        weight: Annotated[Weight, "weight.num_experts is None"],
        out: Annotated[
            Tensor,
            "act[T, weight.out_features] | f32[T, weight.out_features] strided",
            "not weight.activation or out.dtype == x.dtype",
        ],
        live: Count,
        bias: Annotated[Tensor | None, "f32[weight.rows]"] = None,
        addend: Annotated[Tensor | None, "act[T, weight.rows]"] = None,
    ) -> None:
        """out = x @ weight.T + bias + addend, and then the weight's activation."""

    @op
    def expert_matmul(
        self,
        x: Annotated[Tensor, "act[T, weight.in_features] | act[T, K, weight.in_features]"],
        weight: Annotated[Weight, "weight.num_experts is not None"],
        expert_ids: Annotated[Tensor, "i32[T, K]"],
        out: Annotated[Tensor, "act[T, K, weight.out_features]"],
        live: Count,
        bias: Annotated[Tensor | None, "f32[weight.num_experts, weight.rows]"] = None,
    ) -> None:
        """out[t, j] is `matmul` with expert_ids[t, j] of x[t], or of x[t, j] if `x` has three dimensions.

        In a [T, K, N] activation, stride(0) equals K * stride(1).
        """
