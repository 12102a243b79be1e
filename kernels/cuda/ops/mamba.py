"""Launches the scan of a Mamba-2 layer."""

from torch import Tensor

from lockstep.kernels.cuda import mamba, sizes
from lockstep.kernels.cuda.ops.base import Launcher
from lockstep.kernels.cuda.sizes import ceil_div, power_of_two
from lockstep.kernels.layouts import Batch, MambaHeads, StateSlots


class MambaOps(Launcher):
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
        self.launch(
            mamba.selective_scan, (ceil_div(heads.dim, sizes.STATE_COLUMNS), heads.count, len(batch.table_starts)),
            xbc, gate, steps, rates, batch.query_starts, batch.num_sequences, slots.sources, slots.targets, states, out,
            xbc.stride(0), gate.stride(0), steps.stride(0), out.stride(0), heads.count, heads.num_groups, heads.offset,
            heads.min_step, heads.max_step, GROUP=heads.group, DIM=heads.dim, STATE_DIM=heads.state_dim,
            ROWS=power_of_two(heads.state_dim), COLUMNS=sizes.STATE_COLUMNS, num_warps=1,
        )  # fmt: skip
