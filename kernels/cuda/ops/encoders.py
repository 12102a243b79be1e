"""Launches what encoders need: attention without a cache, and pooling."""

import math

from torch import Tensor

from lockstep.kernels.cuda import encoders, tiles
from lockstep.kernels.cuda.ops.base import NO_WINDOW, ROPE_VECTORS, Launcher, axis_options, row_options
from lockstep.kernels.cuda.sizes import ceil_div, power_of_two
from lockstep.kernels.layouts import ONE_AXIS, Axes, Heads, Pooling, Runs

POOLED_COLUMNS = 128


class EncoderOps(Launcher):
    def rope(
        self,
        x: Tensor,
        dim: int,
        rotary: Tensor,
        positions: Tensor | None,
        live: Tensor,
        interleaved: bool = False,
        axes: Axes = ONE_AXIS,
        parts: int = 1,
    ) -> None:
        heads, turned = x.shape[1] // dim, rotary.shape[1] // 2
        self.launch(
            encoders.rope, (ceil_div(len(x) * heads, ROPE_VECTORS),),
            x, rotary, positions, live, x.stride(0), heads, **axis_options(axes),
            DIM=dim, TURNED=turned, GAP=1 if interleaved else turned // parts, VECTORS=ROPE_VECTORS,
            BLOCK=power_of_two(turned),
        )  # fmt: skip

    def bidirectional_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        runs: Runs,
        out: Tensor,
        scale: float | None = None,
        reach: int | None = None,
        bias: Tensor | None = None,
        integer: bool = False,
    ) -> None:
        tile = tiles.attention_tile(qkv.dtype, qkv.dtype, heads.dim)
        self.launch(
            encoders.attend_both_ways, (len(qkv) // tile.rows + len(runs.starts) - 1, heads.query),
            qkv, out, runs.starts, runs.count, bias, qkv.stride(0), out.stride(0),
            heads.query, heads.kv, heads.group, heads.offset, (scale or heads.dim**-0.5) * math.log2(math.e),
            NO_WINDOW if reach is None else min(reach, NO_WINDOW), 0 if bias is None else bias.shape[1],
            DIM=heads.dim, DIM_BLOCK=tile.dim, TILE_ROWS=tile.rows, TILE_KEYS=tile.keys,
            num_warps=tile.warps, num_stages=tile.stages if bias is None else min(tile.stages, 2),
        )  # fmt: skip

    def pool(self, x: Tensor, runs: Runs, pooling: Pooling, out: Tensor, skips: Tensor | None = None) -> None:
        self.launch(
            encoders.pool, (len(out), ceil_div(x.shape[1], POOLED_COLUMNS)),
            x, runs.starts, runs.count, skips, out, x.stride(0), out.stride(0), x.shape[1],
            KIND=pooling.name, BLOCK=POOLED_COLUMNS,
        )  # fmt: skip

    def normalize(self, x: Tensor, live: Tensor) -> None:
        self.launch(encoders.normalize, (len(x),), x, live, x.stride(0), x.shape[1], **row_options(x.shape[1]))
