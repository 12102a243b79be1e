"""Launches ops on several residual streams."""

from typing import NamedTuple

from torch import Tensor

from lockstep.kernels.cuda import streams as kernels
from lockstep.kernels.cuda.ops.base import Launcher, row_options
from lockstep.kernels.cuda.sizes import ROW_GROUP, ceil_div
from lockstep.kernels.layouts import Norm, Weight

SQUEEZE_SPLIT = 512  # inputs that are summed on their own. Changing it changes results


class SqueezeTile(NamedTuple):
    up_to: int  # rows in the step
    rows: int
    apart: bool
    depth_bytes: int
    stages: int


# Each fits in 99 KiB of shared memory. None has been timed on a GPU.
SQUEEZE_TILES = (
    SqueezeTile(64, rows=16, apart=True, depth_bytes=256, stages=4),
    SqueezeTile(512, rows=64, apart=True, depth_bytes=128, stages=4),
    SqueezeTile(2048, rows=64, apart=False, depth_bytes=128, stages=6),
    SqueezeTile(2**31, rows=128, apart=False, depth_bytes=128, stages=4),
)


class StreamOps(Launcher):
    def add_to_streams(
        self, x: Tensor, gates: Tensor | None, streams: Tensor, norm: Norm, out: Tensor, live: Tensor
    ) -> None:
        width, count = x.shape[1], out.shape[1] // x.shape[1]
        self.launch(
            kernels.add_to_streams, (len(x) * count,),
            x, gates, streams, norm.weight, out, live,
            x.stride(0), 0 if gates is None else gates.stride(0), streams.stride(0), out.stride(0), width,
            float(norm.eps), STREAMS=count, **row_options(width),
        )  # fmt: skip

    def squeeze_streams(
        self, x: Tensor, weight: Weight, rank: int, out: Tensor, live: Tensor, addend: Tensor | None = None
    ) -> None:
        tile, stored = next(each for each in SQUEEZE_TILES if len(x) <= each.up_to), weight.data.stride(0)
        columns, rows = ceil_div(weight.rows, ROW_GROUP), ceil_div(len(x), tile.rows)
        partials, tickets = self._scratch["attention_sums"], self._scratch["tickets"]
        splits = ceil_div(stored, SQUEEZE_SPLIT)
        fits = columns * rows <= len(tickets) and columns * ROW_GROUP * rows * tile.rows * splits <= partials.numel()
        apart = tile.apart and fits
        self.launch(
            kernels.squeeze_streams, (columns, rows, splits if apart else 1),
            x, weight.data, addend, out, live, partials, tickets,
            x.stride(0), 0 if addend is None else addend.stride(0), out.stride(0), weight.rows, rank,
            INPUTS=weight.in_features, STORED=stored, SPLIT=SQUEEZE_SPLIT, APART=apart, TILE_ROWS=tile.rows,
            TILE_COLUMNS=ROW_GROUP, TILE_DEPTH=tile.depth_bytes // x.itemsize, num_warps=4, num_stages=tile.stages,
        )  # fmt: skip

    def blend_streams(self, x: Tensor, gates: Tensor, out: Tensor, live: Tensor) -> None:
        sizes = x.stride(0), gates.stride(0), out.stride(0), out.shape[1], x.shape[1] // out.shape[1]
        self._by_column_blocks(kernels.blend_streams, out, x, gates, out, live, *sizes)

    def offer_to_streams(self, queries: Tensor, keys: Tensor, value: Tensor, out: Tensor, live: Tensor) -> None:
        width, count = value.shape[1], out.shape[1] // value.shape[1]
        self.launch(
            kernels.offer_to_streams, (len(out) * count,),
            queries, keys, value, out, live, queries.stride(0), keys.stride(0), value.stride(0), out.stride(0), width,
            width**-0.5, STREAMS=count, **row_options(width),
        )  # fmt: skip
