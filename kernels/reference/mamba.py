"""The scan of a Mamba-2 layer."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from lockstep.kernels.layouts import Batch, MambaHeads, StateSlots
from lockstep.kernels.ops import Ops
from lockstep.kernels.reference.recurrent import recur


class MambaOps(Ops):
    def selective_scan(
        self,
        xbc: Tensor,
        gate: Tensor,
        steps: Tensor,
        rates: Tensor,
        heads: MambaHeads,
        batch: Batch,
        slots: StateSlots,
        states: Tensor,
        out: Tensor,
    ) -> None:
        groups = (torch.arange(heads.count) + heads.offset) // heads.group
        log_rate, bias, skip = rates.double()[..., None, None]

        def advance(state: Tensor, token: int) -> Tensor:
            x = xbc[token, : heads.width].double().view(heads.count, 1, heads.dim)
            b, c = xbc[token, heads.width :].double().view(2, heads.num_groups, 1, heads.state_dim)[:, groups]
            dt = softplus(steps[token, :, None, None] + bias).clamp(heads.min_step, heads.max_step)
            state = state * (-log_rate.exp() * dt).exp() + b.mT * x * dt
            out[token] = (c @ state + x * skip).flatten() * silu(gate[token].double())
            return state.float()

        recur(advance, batch, slots, states.unflatten(2, (heads.state_dim, heads.dim)))
