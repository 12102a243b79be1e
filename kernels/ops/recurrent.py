"""Declares ops that carry a state from token to token."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import Batch, DeltaHeads, StateSlots
from lockstep.kernels.ops.base import Backend, op


class RecurrentOps(Backend):
    @op
    def convolve(
        self,
        x: Annotated[Tensor, "act[T, N]"],
        weight: Annotated[Tensor, "f32[K, N]", "1 < K <= MAX_TAPS"],
        batch: Batch,
        slots: StateSlots,
        history: Annotated[Tensor, "f32[_, (K - 1) * dilation, N]"],
        out: Annotated[Tensor, "act[T, N]"],
        silu: bool = True,
        bias: Annotated[Tensor | None, "f32[N]"] = None,
        dilation: Annotated[int, "0 < (K - 1) * dilation < 2 * MAX_TAPS"] = 1,
    ) -> None:
        """out[t] = bias + the sum of x[t - (K - 1 - j) * dilation] * weight[j], or its silu.

        A sequence's state is its last rows of x.
        """

    @op
    def delta_rule(
        self,
        qkv: Annotated[Tensor, "act[T, heads.channels]"],
        gates: Annotated[Tensor, "f32[T, 2 * heads.value] strided"],
        rates: Annotated[Tensor, "f32[2, heads.value]"],
        heads: DeltaHeads,
        batch: Batch,
        slots: StateSlots,
        states: Annotated[Tensor, "f32[_, heads.value, heads.key_dim * heads.value_dim]"],
        out: Annotated[Tensor, "act[T, heads.value * heads.value_dim]"],
    ) -> None:
        """The gated delta rule, a token at a time. The order within a head's state S is the backend's.

        A row of `gates` is b, then a. With q and k scaled to unit length:

            S *= exp(-exp(rates[0]) * softplus(a + rates[1]))
            S += outer(k, sigmoid(b) * (v - k @ S))
            out = q @ S / sqrt(key_dim)
        """
