"""Launches the indexer and sparse attention."""

import math

import torch
from torch import Tensor

from lockstep.kernels.cuda import sparse
from lockstep.kernels.cuda.ops.attention import AttentionOps
from lockstep.kernels.cuda.ops.base import axis_options
from lockstep.kernels.cuda.sizes import ceil_div, power_of_two
from lockstep.kernels.layouts import ONE_AXIS, Axes, Batch, Heads, Indexer, KvCache

# Changing any of these changes results.
SELECTED_SPLIT = 128  # tokens that are summed on their own
SELECTED_TILE = {"TILE_KEYS": 32, "num_warps": 4, "num_stages": 3}
SCORE_TILE = {"TILE_GROUPS": 64, "num_warps": 4, "num_stages": 2}
SCORE_COLUMNS = 64  # heads of neighbouring tokens, which share each read of a key
# For float32 and the widest heads, which take far more shared memory.
SMALL_SELECTED_TILE = {"TILE_KEYS": 16, "num_warps": 8, "num_stages": 1}
SMALL_SCORE_TILE = {"TILE_GROUPS": 16, "num_warps": 8, "num_stages": 1}

CHOICE_TILE = {"BLOCK": 4096, "num_warps": 8}
RESIDENT = 4  # programs that keep a multiprocessor busy


class SparseOps(AttentionOps):
    def rope_and_store_index(
        self,
        indexer: Indexer,
        q: Tensor,
        pooled: Tensor,
        qk_norm: Tensor,
        eps: float,
        rotary: Tensor,
        batch: Batch,
        keys: Tensor,
        first_shifts: Tensor,
        axes: Axes = ONE_AXIS,
    ) -> None:
        self.launch(
            sparse.rope_and_store_index, (len(q), 2),
            q, pooled, qk_norm, rotary, keys, first_shifts, *_layout(batch), q.stride(0), pooled.stride(0), float(eps),
            **axis_options(axes), **_head_options(indexer), TURNED=rotary.shape[1] // 2,
        )  # fmt: skip

    def select_groups(
        self, indexer: Indexer, q: Tensor, batch: Batch, keys: Tensor, scores: Tensor, out: Tensor
    ) -> None:
        if scores.shape[1] <= indexer.top_k:
            return
        tile = SMALL_SCORE_TILE if q.dtype == torch.float32 else SCORE_TILE
        tile_tokens = SCORE_COLUMNS // power_of_two(indexer.num_heads)
        span = tile_tokens if len(q) > 2 * len(batch.table_starts) else 1
        for first in range(0, len(q), len(scores)):
            rows = min(len(q) - first, len(scores))
            spans = ceil_div(rows, span)
            shares = min(
                ceil_div(RESIDENT * self._multiprocessors, spans), ceil_div(scores.shape[1], tile["TILE_GROUPS"])
            )
            self.launch(
                sparse.score_groups, (spans, shares),
                q, keys, scores, *_layout(batch), q.stride(0), scores.stride(0), first, first + rows, span,
                indexer.dense_positions,
                **_head_options(indexer), TILE_TOKENS=tile_tokens, **tile,
            )  # fmt: skip
            self.launch(
                sparse.choose_groups, (rows,),
                scores, out, batch.positions, batch.sequences, batch.block_tables, batch.table_starts, batch.num_tokens,
                scores.stride(0), first, indexer.top_k, RATIO=indexer.ratio, **CHOICE_TILE,
            )  # fmt: skip

    def sparse_attention(
        self, indexer: Indexer, q: Tensor, heads: Heads, batch: Batch, cache: KvCache, selection: Tensor, out: Tensor
    ) -> None:
        self.attention(q, heads, batch, cache, out, limit=indexer.dense_positions)
        if self._extent.positions <= indexer.dense_positions:
            return
        scratch, splits = self._scratch, ceil_div(indexer.top_k * indexer.ratio, SELECTED_SPLIT)
        few = len(q) * heads.kv < RESIDENT * self._multiprocessors
        spread = few and len(q) * splits <= len(scratch["attention_sums"])
        small = heads.dim > 256 or torch.float32 in (q.dtype, cache.data.dtype)
        self.launch(
            sparse.attend_selected, (len(q), heads.kv, splits if spread else 1),
            q, self._readable(cache), cache.scales, selection, out,
            scratch["attention_sums"], scratch["attention_stats"], scratch["tickets"],
            batch.positions, batch.num_tokens,
            q.stride(0), out.stride(0), heads.query, heads.kv, heads.offset, heads.dim**-0.5 * math.log2(math.e),
            indexer.top_k, RATIO=indexer.ratio, SPLIT=SELECTED_SPLIT, GROUP=heads.group,
            DIM=heads.dim, DIM_BLOCK=max(16, power_of_two(heads.dim)), TILE_ROWS=max(16, power_of_two(heads.group)),
            **SMALL_SELECTED_TILE if small else SELECTED_TILE,
        )  # fmt: skip


def _layout(batch: Batch) -> tuple[Tensor, ...]:
    return (
        batch.positions,
        batch.sequences,
        batch.query_starts,
        batch.block_tables,
        batch.table_starts,
        batch.num_tokens,
    )


def _head_options(indexer: Indexer) -> dict[str, int]:
    return {
        "HEADS": indexer.num_heads,
        "HEADS_BLOCK": power_of_two(indexer.num_heads),
        "DIM": indexer.dim,
        "DIM_BLOCK": max(16, power_of_two(indexer.dim)),
        "RATIO": indexer.ratio,
    }
