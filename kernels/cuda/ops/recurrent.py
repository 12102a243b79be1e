"""Launches ops that carry a state from token to token."""

from torch import Tensor

from lockstep.kernels.cuda import recurrent, sizes
from lockstep.kernels.cuda.ops.base import Launcher
from lockstep.kernels.cuda.sizes import ceil_div, power_of_two
from lockstep.kernels.layouts import MAX_TAPS, Batch, DeltaHeads, StateSlots


class RecurrentOps(Launcher):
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
        window = history.shape[1] + 1
        # A thread holds its part of the tile once for each row of the window, and the first tile covers the history.
        long, short = ((128, 16), (MAX_TAPS, 128)) if window <= MAX_TAPS else ((32, 32), (2 * MAX_TAPS, 32))
        tokens, columns = long if len(x) > 2 * len(batch.table_starts) else short
        self.launch(
            recurrent.convolve, (len(batch.table_starts), ceil_div(x.shape[1], columns)),
            x, weight, bias, batch.query_starts, batch.num_sequences, slots.sources, slots.targets, history, out,
            x.stride(0), out.stride(0), x.shape[1],
            WINDOW=window, DILATION=dilation, SILU=silu, TOKENS=tokens, COLUMNS=columns, num_warps=4,
        )  # fmt: skip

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
        strips = ceil_div(heads.value_dim, sizes.STATE_COLUMNS)
        self.launch(
            recurrent.delta_rule, (strips, heads.value, len(batch.table_starts)),
            qkv, gates, rates, batch.query_starts, batch.num_sequences, slots.sources, slots.targets, states, out,
            qkv.stride(0), gates.stride(0), out.stride(0), heads.value, heads.key, heads.offset,
            GROUP=heads.group, KEY_DIM=heads.key_dim, VALUE_DIM=heads.value_dim, KEYS=power_of_two(heads.key_dim),
            VALUES=sizes.STATE_COLUMNS, num_warps=1,
        )  # fmt: skip
