"""Launches attention through the KV cache."""

import math

from torch import Tensor

from lockstep.kernels.cuda import attention, sizes, tiles
from lockstep.kernels.cuda.ops.base import NO_WINDOW, ROPE_VECTORS, Launcher, axis_options
from lockstep.kernels.cuda.sizes import ceil_div, power_of_two
from lockstep.kernels.layouts import ONE_AXIS, PLAIN_SCORING, Axes, Batch, Heads, KvCache, Scoring

ATTENTION_RESIDENT = 2  # programs on a multiprocessor


class AttentionOps(Launcher):
    def rope_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor | None,
        heads: Heads,
        batch: Batch,
        cache: KvCache,
        qk_norm: Tensor | None = None,
        eps: float = 0.0,
        interleaved: bool = False,
        store: bool = True,
        axes: Axes = ONE_AXIS,
    ) -> None:
        kv_heads, (data, storage) = heads.kv * store, self._writable(cache)
        self.launch(
            attention.rope_and_store, (ceil_div(len(qkv) * (heads.query + 2 * kv_heads), ROPE_VECTORS),),
            qkv, rotary, qk_norm, data, cache.scales,
            batch.positions, batch.sequences, batch.block_tables, batch.table_starts, batch.num_tokens,
            qkv.stride(0), heads.query, kv_heads, float(eps), **axis_options(axes),
            DIM=heads.dim, HALF_BLOCK=power_of_two(heads.dim // 2), VECTORS=ROPE_VECTORS, **storage,
            TURNED=0 if rotary is None else rotary.shape[1] // 2, INTERLEAVED=interleaved, STORE=store, num_warps=8,
        )  # fmt: skip

    def attention(
        self,
        q: Tensor,
        heads: Heads,
        batch: Batch,
        cache: KvCache,
        out: Tensor,
        window: int | None = None,
        scoring: Scoring = PLAIN_SCORING,
        ahead: Tensor | None = None,
        limit: int | None = None,
    ) -> None:
        """Sparse attention, which takes the later rows itself, gives a `limit` of positions."""
        tile, scratch = tiles.attention_tile(q.dtype, cache.data.dtype, heads.dim), self._scratch
        tile_rows, partials = max(tile.rows, power_of_two(heads.group)), len(scratch["attention_sums"])
        most_tiles = len(q) // (tile_rows // heads.group) + len(batch.table_starts)
        most_turns = most_tiles * heads.kv * ceil_div(self._extent.positions, sizes.ATTENTION_SPLIT)
        scale = scoring.scale or heads.dim**-0.5
        self.launch(
            attention.attend, (min(most_turns, ATTENTION_RESIDENT * self._multiprocessors),),
            q, self._readable(cache), cache.scales, out,
            scratch["attention_sums"], scratch["attention_stats"], scratch["tickets"],
            batch.positions, batch.query_starts, batch.block_tables, batch.table_starts, batch.num_sequences,
            q.stride(0), out.stride(0), heads.query, heads.kv, heads.offset, min(window or NO_WINDOW, NO_WINDOW),
            scale * math.log2(math.e), partials, scoring.slopes, scoring.sinks, ahead, limit,
            CAP=scoring.cap and scoring.cap / scale,
            GROUP=heads.group, DIM=heads.dim, DIM_BLOCK=tile.dim, TILE_ROWS=tile_rows, TILE_KEYS=tile.keys,
            SEQUENCES=power_of_two(max(self._extent.sequences, 128)), num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
