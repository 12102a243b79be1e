"""Declares the scan of a Mamba-2 layer."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import Batch, MambaHeads, StateSlots
from lockstep.kernels.ops.base import Backend, op


class MambaOps(Backend):
    @op
    def selective_scan(
        self,
        xbc: Annotated[Tensor, "act[T, heads.channels]"],
        gate: Annotated[Tensor, "act[T, heads.width]"],
        steps: Annotated[Tensor, "act[T, heads.count]"],
        rates: Annotated[Tensor, "f32[3, heads.count]"],
        heads: MambaHeads,
        batch: Batch,
        slots: StateSlots,
        states: Annotated[Tensor, "f32[_, heads.count, heads.state_dim * heads.dim]"],
        out: Annotated[Tensor, "act[T, heads.width]"],
    ) -> None:
        """Mamba-2's recurrence and its gate, a token at a time. The order within a head's state S is the backend's.

        dt = softplus(steps + rates[1]), clamped between heads.min_step and heads.max_step
        S = S * exp(-exp(rates[0]) * dt) + outer(b, x * dt)
        out = (c @ S + x * rates[2]) * silu(gate)
        """
