"""Launches the scan of a Mamba-2 layer."""

from torch import Tensor

from lockstep.kernels.cuda import mamba, mamba_tiles, sizes
from lockstep.kernels.cuda.ops.base import Launcher
from lockstep.kernels.cuda.sizes import ceil_div, power_of_two
from lockstep.kernels.layouts import SCAN_TILE, Batch, MambaHeads, StateSlots

TILE_STAGES = 3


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
        recent: Tensor | None = None,
    ) -> None:
        inputs, sequences = (xbc, gate, steps, rates), len(batch.table_starts)
        runs = batch.query_starts, batch.num_sequences, slots.sources, slots.targets
        strides = [each.stride(0) for each in (xbc, gate, steps, out)]
        scalars = *strides, heads.count, heads.num_groups, heads.offset, heads.min_step, heads.max_step
        shape = {"GROUP": heads.group, "DIM": heads.dim, "STATE_DIM": heads.state_dim}
        if recent is None:
            self.launch(
                mamba.selective_scan, (ceil_div(heads.dim, sizes.STATE_COLUMNS), heads.count, sequences),
                *inputs, *runs, states, out, *scalars,
                **shape, ROWS=power_of_two(heads.state_dim), COLUMNS=sizes.STATE_COLUMNS, num_warps=1,
            )  # fmt: skip
            return
        dims, state_dims = (max(power_of_two(size), 16) for size in (heads.dim, heads.state_dim))
        self.launch(
            mamba_tiles.scan_tiles, (heads.count, sequences),
            *inputs, batch.positions, *runs, states, recent, out, *scalars,
            **shape, RECENT_ROW=heads.recent_size // (SCAN_TILE - 1), DIMS=dims, STATE_DIMS=state_dims,
            STAGES=TILE_STAGES, num_warps=8 if dims > 64 else 4,
        )  # fmt: skip
