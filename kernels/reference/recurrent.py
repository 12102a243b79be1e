"""The mixers that carry a state from token to token."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch, DeltaHeads, StateSlots
from lockstep.kernels.ops import Ops


class RecurrentOps(Ops):
    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        batch: Batch,
        slots: StateSlots,
        history: Tensor,
        out: Tensor,
        silu: bool = True,
        bias: Tensor | None = None,
        dilation: int = 1,
    ) -> None:
        def advance(earlier: Tensor, token: int) -> Tensor:
            inputs = torch.cat([earlier, x[token, None]])
            total = (inputs[::dilation].double() * weight).sum(0) + (0 if bias is None else bias)
            out[token] = torch.nn.functional.silu(total) if silu else total
            return inputs[1:]

        recur(advance, batch, slots, history)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        rates: Tensor,
        heads: DeltaHeads,
        batch: Batch,
        slots: StateSlots,
        states: Tensor,
        out: Tensor,
    ) -> None:
        key_heads, split = (torch.arange(heads.value) + heads.offset) // heads.group, 2 * heads.key * heads.key_dim

        def advance(state: Tensor, token: int) -> Tensor:
            qk = qkv[token, :split].double().view(2, heads.key, 1, heads.key_dim)[:, key_heads]
            q, k = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            v, (b, a) = qkv[token, split:].view(heads.value, 1, -1), gates[token].double().view(2, -1)
            state = state * (-rates[0].exp() * torch.nn.functional.softplus(a + rates[1])).exp()[:, None, None]
            state = state + k.mT * b.sigmoid()[:, None, None] * (v - k @ state)
            out[token] = (q @ state).flatten() * heads.key_dim**-0.5
            return state.float()

        recur(advance, batch, slots, states.unflatten(2, (heads.key_dim, heads.value_dim)))


def recur(advance: Callable[[Tensor, int], Tensor], batch: Batch, slots: StateSlots, pool: Tensor) -> None:
    for sequence in range(int(batch.num_sequences)):
        source = int(slots.sources[sequence])
        state = pool[source - 1] if source else torch.zeros_like(pool[0])
        for token in range(*batch.query_starts[sequence : sequence + 2].tolist()):
            state = advance(state, token)
            if target := int(slots.targets[token]):
                pool[target - 1] = state
